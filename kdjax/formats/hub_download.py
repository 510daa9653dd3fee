"""Downloads from the Hugging Face Hub, with the local cache as a fallback."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path

from kdjax.errors import KdjaxError, first_line


class HubUnreachableError(KdjaxError):
    """The Hub did not say whether a file exists, and the file is not cached."""


def download_file(
    repository_id: str, revision: str | None, filename: str, local_files_only: bool = False
) -> Path | None:
    """Returns the cached path of a repository's file, or None if there is no such file.

    With `local_files_only`, no request is sent.

    Raises:
        HubUnreachableError: if the request failed and the file is not cached.
        KdjaxError: if the Hub denied access, or has no such repository or revision.
    """
    import huggingface_hub  # slow to import
    from huggingface_hub import errors

    location = f"hf:{repository_id}"
    download = functools.partial(
        huggingface_hub.hf_hub_download, repository_id, filename, revision=revision
    )
    try:
        if local_files_only:
            return Path(download(local_files_only=True))
        return Path(call_with_cache_fallback(download))
    except errors.HFValidationError as error:
        raise KdjaxError(f"{location} is not a valid name; write hf:ORG/NAME") from error
    except errors.RevisionNotFoundError as error:
        raise KdjaxError(
            f"{location} has no revision {revision}; name a branch, tag or commit after the @"
        ) from error
    except errors.GatedRepoError as error:
        raise KdjaxError(
            f"{location} is gated; request access on its Hub page, then log in with "
            "`hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise KdjaxError(
            f"{location} does not exist or is private; check the name, or log in with "
            "`hf auth login` or set HF_TOKEN"
        ) from error
    except Exception as error:  # the HTTP client, the Hub and the cache each have their own types
        status = _get_http_status(error)
        if status == HTTPStatus.NOT_FOUND:
            return None
        if _is_denial(error):
            raise KdjaxError(
                f"access to {filename} of {location} was denied (HTTP {status}); log in with "
                "`hf auth login` or set HF_TOKEN, for an account that may read it"
            ) from error
        cause = _describe_failure(error)
        raise HubUnreachableError(f"{filename} of {location} is not cached, and {cause}") from error


def call_with_cache_fallback[T](load: Callable[..., T]) -> T:
    """Calls `load`, and again with `local_files_only=True` if it fails other than by a denial.

    If the second call fails too, the first error is raised, as it holds the cause.
    """
    try:
        return load(local_files_only=False)
    except Exception as error:
        if not _is_denial(error):
            with contextlib.suppress(Exception):
                return load(local_files_only=True)
        raise


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _get_http_status(error: BaseException) -> int | None:
    for cause in _iterate_causes(error):
        response = getattr(cause, "response", None)
        if response is not None:
            return response.status_code
    return None


def _is_denial(error: BaseException) -> bool:
    return _get_http_status(error) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


def _describe_failure(error: BaseException) -> str:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set; unset it, or copy the whole snapshot into the cache"
    *_, root_cause = _iterate_causes(error)
    return (
        f"the download from {constants.ENDPOINT} failed "
        f"({type(root_cause).__name__}: {first_line(root_cause)}); correct that and run again"
    )
