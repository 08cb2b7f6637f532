"""Fetches a model from the Hugging Face Hub into a folder.

Files arrive in a hidden folder, all from one commit, and are moved into place once all are there.
So a pull that is cut short leaves the model that was there, or none, and never part of one.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from ballast._errors import Error, invalid
from ballast._hub_files import Choice, choose

_HIDDEN = ".pull"
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class Pulled:
    """`model` is what a server opens it by, and `fetched_bytes` what was not there yet."""

    model: str
    folder: str
    commit: str
    files: list[str]
    size_bytes: int
    fetched_bytes: int


def pull(name: str, root: Path, revision: str | None = None, file: str | None = None) -> Pulled:
    """Brings `root`/`name` up to date with the repository `name`."""
    try:
        import huggingface_hub as hub
        from huggingface_hub.utils import WeakFileLock, validate_repo_id
    except ImportError as error:
        how = "pip install 'ballast-client[text]'"
        raise ImportError(f"pulling needs huggingface_hub: {how}") from error

    with _explaining(name, revision):
        validate_repo_id(name)
        commit = hub.model_info(name, revision=revision).sha
        tree = hub.list_repo_tree(name, revision=commit, recursive=True)
        listed = {e.path: e for e in tree if hasattr(e, "blob_id") and _stays_inside(e.path)}
        folder = _Folder(root / name)

        def fetch(path: str) -> Path:
            return Path(hub.hf_hub_download(name, path, revision=commit, local_dir=folder.incoming))

        choice = choose(name, listed, file, lambda path: fetch(path).read_bytes())
        folder.incoming.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(folder.lock):
            fetched = folder.update(choice, listed, fetch)
    return Pulled(
        Path(name, choice.entry).as_posix(),
        str(folder.path.absolute()),
        commit,
        choice.files,
        sum(listed[path].size for path in choice.files),
        sum(listed[path].size for path in fetched),
    )


def _stays_inside(path: str) -> bool:
    return all(part and not part.startswith(".") for part in path.replace("\\", "/").split("/"))


class _Folder:
    """A model's folder, with a record of the files that were pulled into it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.incoming = path / _HIDDEN / "incoming"
        self.lock = path / _HIDDEN / "lock"
        self._record = path / _HIDDEN / "files.json"
        if not self._record.exists() and any(path.glob("[!.]*")):
            raise invalid(
                f"{path} holds files that were not pulled. Move them, or use another root"
            )

    def update(
        self, choice: Choice, listed: dict[str, Any], fetch: Callable[[str], Path]
    ) -> list[str]:
        """Returns the files that it had to fetch."""
        blobs = self._read_record()

        def is_current(file: str) -> bool:
            path, entry = self.path / file, listed[file]
            is_whole = path.is_file() and path.stat().st_size == entry.size
            return is_whole and blobs.get(file) == entry.blob_id

        # The largest last: without its weights, a folder is no model.
        missing = [file for file in choice.files if not is_current(file)]
        missing.sort(key=lambda file: listed[file].size)
        arrived = {file: fetch(file) for file in missing}

        # Each GGUF file is a model of its own, and the other files make up one.
        outdated = {*missing}
        if not choice.entry.endswith(".gguf"):
            outdated.update(f for f in blobs if f not in choice.files and not f.endswith(".gguf"))
        self._write_record(blobs | dict.fromkeys(outdated, ""))
        for file in outdated:
            (self.path / file).unlink(missing_ok=True)
            blobs.pop(file, None)
        for file, source in arrived.items():
            (self.path / file).parent.mkdir(parents=True, exist_ok=True)
            source.replace(self.path / file)
        self._write_record(blobs | {file: listed[file].blob_id for file in missing})
        shutil.rmtree(self.incoming, ignore_errors=True)
        return missing

    def _read_record(self) -> dict[str, str]:
        """Each file's id in the repository. If the record is lost, all are fetched again."""
        try:
            blobs = dict(json.loads(self._record.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}
        return {file: blob for file, blob in blobs.items() if _stays_inside(file)}

    def _write_record(self, blobs: dict[str, str]) -> None:
        draft = self._record.with_suffix(".new")
        draft.write_text(json.dumps(blobs, indent=2), encoding="utf-8")
        draft.replace(self._record)


@contextmanager
def _explaining(name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    code = grpc.StatusCode
    try:
        yield
    except errors.HFValidationError:
        example = "Qwen/Qwen3-0.6B. One of its files is chosen with --file"
        raise invalid(f"{name!r} is not a model's name on the Hub, such as {example}") from None
    except errors.GatedRepoError:
        message = f"{name} is gated: accept its terms on its page, and {_LOG_IN}"
        raise Error(code.PERMISSION_DENIED, message) from None
    except errors.RepositoryNotFoundError:
        message = f"the Hub has no model {name}. If it is a private one, {_LOG_IN}"
        raise Error(code.NOT_FOUND, message) from None
    except errors.RevisionNotFoundError:
        raise Error(code.NOT_FOUND, f"{name} has no revision {revision!r}") from None
    except (errors.HTTPError, errors.OfflineModeIsEnabled, errors.EntryNotFoundError) as error:
        cause = " ".join(str(error).split())
        raise Error(code.UNAVAILABLE, f"cannot fetch {name} from the Hub: {cause}") from None
