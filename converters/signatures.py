"""This module recognises, by their first bytes, the files that people pass by mistake."""

from pathlib import Path

from kobento.errors import ModelError

JLD2_SIGNATURES = (b"HDF5-based Julia Data Format", b"Julia data file (HDF5)")


def first_bytes(file: Path) -> bytes:
    """Returns the start of a file, or raises ModelError if the file is empty or is a Git LFS pointer."""
    with file.open("rb") as stream:
        head = stream.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise ModelError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    if not head:
        raise ModelError(f"{file} is empty, as if its download was cut off. Fetch it again.")
    return head


def require_jld2(file: Path) -> None:
    """Raises ModelError unless the file starts as a JLD2 file does. One that is cut off in its signature passes."""
    head = first_bytes(file)
    if not any(signature.startswith(head[: len(signature)]) for signature in JLD2_SIGNATURES):
        raise ModelError(
            f"{file} is not a JLD2 file. "
            "Pass a checkpoint that JLD2.jl saved, a GGUF file, or a Hugging Face model's folder."
        )
