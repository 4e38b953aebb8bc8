import pytest
from support import DATA, H100

import gpumemlab
from gpumemlab.device.devices import DeviceInfo
from gpumemlab.model.sizes import GiB
from gpumemlab.results.profiles import keep_profile, profile_path, stored_profile


def test_a_full_measurement_replaces_the_stored_profile():
    named = H100.allocators | {"managed": H100.allocators["malloc"]}
    stale = {"mirrored": True, "devices": 2, "region_bytes": [GiB, GiB], "allocators": named}
    keep_profile(H100.model_copy(update=stale))
    keep_profile(H100, whole=True)
    stored = stored_profile(H100.uuid, H100.driver)
    assert (stored.mirrored, stored.region_bytes, stored.devices) == (False, [], 1)
    assert "managed" in stored.allocators


@pytest.mark.parametrize("allocator", ["malloc", "async", "cupy-pool", "torch"])
def test_a_profile_of_the_first_release_serves_without_measuring(allocator):
    released = (DATA / "format-1/profile.json").read_bytes()
    uuid, driver = "GPU-dcb50268-fc97-d691-13a3-ee8fa5521c99", "580.178.04"
    path = profile_path(uuid, driver)
    path.parent.mkdir()
    path.write_bytes(released)
    served = gpumemlab.profile(
        DeviceInfo(uuid, "a GPU that is not there", uuid=uuid, driver=driver), allocator, heap=True
    )
    assert served.rules(allocator).granule_bytes == 512 and path.read_bytes() == released


def test_comparing_the_gpus_again_clears_mirrored():
    keep_profile(H100.model_copy(update={"mirrored": True, "devices": 2}))
    keep_profile(H100.model_copy(update={"devices": 2}))
    assert not stored_profile(H100.uuid, H100.driver).mirrored


@pytest.mark.parametrize("whole", [False, True])
def test_a_truncated_profile_is_replaced(whole):
    keep_profile(H100)
    path = profile_path(H100.uuid, H100.driver)
    path.write_bytes(path.read_bytes()[:200])
    keep_profile(H100, whole)
    assert stored_profile(H100.uuid, H100.driver) == H100
