"""Results made without measuring, for tests of what reads them."""

from gpumemlab.results.files import table_csv
from gpumemlab.results.results import Bundle, Provenance, Record


def save(out, experiment="mine", gpu="GPU A", uuid=None, driver="580", tables=None, files=None, **fields):
    """A measured result if it has a `uuid`, and otherwise a simulated one. Returns its record."""
    tables = tables or {}
    record = Record(
        experiment=experiment,
        device=uuid or f"sim:{gpu}",
        simulated=not uuid,
        provenance=Provenance(gpu=gpu, uuid=uuid, driver=driver if uuid else None),
        tables={name: len(rows) for name, rows in tables.items()},
        **{"status": "ok"} | fields,
    )
    written = {f"{name}.csv": table_csv(rows, origin=record.origin) for name, rows in tables.items()}
    Bundle(record, written | (files or {})).save(out)
    return record


def grid(out, gpus=("GPU A", "GPU B"), sizes=("1 KiB", "64 KiB", "1 MiB"), counts=(1, 10, 100), **fields):
    """A sweep of a user's notebook. The second GPU costs twice as much."""
    for factor, gpu in enumerate(gpus, 1):
        for kib, size in zip((1, 64, 1024), sizes, strict=False):
            for count in counts:
                findings = {"cost_bytes": 1024 * kib * count * factor, "page_bytes": 4096, "note": "text"}
                save(out, gpu=gpu, parameters={"size": size, "count": count, "seed": 7}, findings=findings, **fields)
