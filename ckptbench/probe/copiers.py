"""Notice the commands, such as `aws s3 cp` or `rsync`, with which a job sends a checkpoint on."""

from __future__ import annotations

import os
import re
import shlex
from itertools import takewhile
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from .places import is_url, place_of

_LOCAL = ("cp", "mv", "rsync", "scp", "rclone")
_REMOTE = ("aws", "s5cmd", "s3cmd", "mc", "gsutil", "gcloud", "azcopy", "hdfs")
_SHELLS, _HELPERS = ("sh", "bash"), ("rm", "mkdir", "sync", "touch")
# With one of these, the words do not show which files go where.
_UNCLEAR = re.compile(r"--(exclude|include|filter|files-from|dry|target-dir)|-[tnx]$|~|.*[$`]")
_OPTIONS_OF_A_REMOTE = re.compile(r",[^/]*=.*:")
_REDIRECTION = re.compile(r"\s\d?>[>&]?\s*[^\s;&|]+")
_WITH_A_HOST = re.compile(r"[^/]*:")


class Copy(NamedTuple):
    program: str
    source: str
    destination: str
    """What `source` is called there."""
    has_verdict: bool
    """The exit code is that of the copy, and not of another command in the same shell."""
    moves: bool
    """It also removes the source."""


def copy_in(command: Any, folder: Any, is_saved: Callable[[str], bool]) -> Copy | None:
    """Read the arguments of `subprocess.Popen`. `folder` is the one in which it runs."""
    is_text = isinstance(command, (str, bytes, os.PathLike))
    if not isinstance(command, (list, tuple)) and not is_text:  # An iterator must stay unread.
        return None
    words = [os.fsdecode(each) for each in ([command] if is_text else command)]
    if len(words) > 2 and os.path.basename(words[0]) in _SHELLS and words[1] == "-c":
        words = words[2:3]
    commands, has_verdict = _split(words[0]) if len(words) == 1 else ([words], True)
    found = [next(_copies(each, folder or "", is_saved), None) for each in commands]
    others = [each[0] for each, copy in zip(commands, found) if each and not copy]
    if not (last := next(filter(None, reversed(found)), None)):
        return None
    has_verdict &= all(os.path.basename(name) in _HELPERS for name in others)
    return last._replace(has_verdict=has_verdict, moves=last.moves or "rm" in others)


def _split(script: str) -> tuple[list[list[str]], bool]:
    lexer = shlex.shlex(_REDIRECTION.sub("", script), posix=True, punctuation_chars=";&|")
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:
        return [], False
    commands: list[list[str]] = [[]]
    for word in words:
        if word.strip(";&|"):
            commands[-1].append(word)
        else:
            commands.append([])
    has_verdict = all(word.strip(";&|") or word == "&&" for word in words)
    return commands, has_verdict and "\n" not in script.strip()


def _copies(words: Sequence[str], folder: Any, is_saved: Callable[[str], bool]) -> Iterator[Copy]:
    """The program may follow others, such as `nohup` or `timeout 60`."""
    names = [os.path.basename(word) for word in words]
    start = next((n for n, name in enumerate(names) if name in (*_LOCAL, *_REMOTE)), len(words))
    if start == len(words) or any(map(_UNCLEAR.match, words[start:])):
        return
    for index, word in enumerate(words[start + 1 :], start + 1):
        source = place_of(os.path.join(folder, re.sub(r"/(\*|\.)?$", "", word)))
        # What follows an option may be that option's value, such as a secret.
        later = list(takewhile(lambda each: not each.startswith("-"), words[index + 1 :]))
        if later and source and not is_url(word) and is_saved(source):
            target = _OPTIONS_OF_A_REMOTE.sub(":", later[-1])
            destination = _destination(names[start], word, target, folder)
            moves = not {"mv", "move", "--remove-source-files"}.isdisjoint(names[start:])
            yield Copy(names[start], source, destination, True, moves)


def _destination(program: str, source: str, target: str, folder: Any) -> str:
    is_a_file = os.path.isfile(os.path.join(folder, source))
    if is_url(target) or program in _REMOTE or _WITH_A_HOST.match(target):
        is_inside = is_a_file and target.endswith("/")
        target = target if is_url(target) else f"{program}://{target}"
    else:
        target = os.path.join(folder, target)
        sends_contents = source.endswith(("/*", "/.", *(("/",) if program == "rsync" else ())))
        if program == "rclone":
            is_inside = is_a_file
        else:
            is_a_folder = os.path.isdir(target) or (program == "rsync" and not is_a_file)
            is_inside = is_a_folder and not sends_contents
    place = place_of(target) or target
    return f"{place}/{os.path.basename(source.rstrip('/'))}" if is_inside else place
