"""The `your-program` notebook, run as a user would edit it."""

import nbformat
from nbclient import NotebookClient
from support import DATA, TESTS

PASTED = r'''%%explain
Traceback (most recent call last):
  File "C:\Users\me\new\train.py", line 3, in <module>
    """Train the model."""
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 6.00 GiB (GPU 0; 8.00 GiB total capacity; 6.00 GiB already allocated; 1.00 GiB free; 6.10 GiB reserved in total by PyTorch)
'''


def test_with_a_file_and_a_pasted_error_no_sample_is_answered():
    notebook = nbformat.read(TESTS.parent / "notebooks/your-program.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    cells[0].source += f"\ndevice, trace = 'sim:h100', {str(DATA / 'training/wide-none.pickle.gz')!r}"
    pasted = next(cell for cell in cells if cell.source.startswith("%%explain"))
    pasted.source = PASTED
    NotebookClient(notebook).execute()

    said = [output.get("text") or output.data.get("text/plain", "") for cell in cells for output in cell.outputs]
    assert sum("wide-none" in text for text in said) >= 4 and any("fused=True" in text for text in said)
    assert not any(sample in text for text in said for sample in ("jobs.py", "gpt-batch", "fragmented.", "leaking."))
    assert "shortage" in pasted.outputs[0].data["text/plain"]
