"""Keep a command's secrets off the network.

Every host of a job has parsed the same command, and so can list the same secrets in the same order.
The coordinator sends each one's number in its place, and a rank looks that up in its host's list.
"""

import re
from collections.abc import Callable, Iterable
from typing import Self

from msgspec import Struct, structs

from ckptbench.planning.request import Request
from ckptbench.planning.targets import Target
from ckptbench.redaction import is_secret, secrets_in_urls

_REFERENCE = re.compile("\0([0-9]+)\0")  # No argument of a command can hold a zero byte.


class Secrets(Struct, frozen=True):
    whole: tuple[str, ...] = ()
    """The values of secret storage options, and the `--between` command."""
    in_urls: tuple[str, ...] = ()

    @classmethod
    def of(cls, request: Request, arguments: Iterable[str] = ()) -> Self:
        invocation = request.invocation
        whole = [value for name, value in invocation.storage_option if is_secret(name, value)]
        if invocation.between:
            whole.append(invocation.between)
        urls = [*arguments, *invocation.target, *(value for _, value in invocation.storage_option)]
        urls += [request.settings.get(name, "") for name in ("endpoint_url", "resume")]
        return cls(tuple(whole), tuple(each for url in urls for each in secrets_in_urls(url)))

    def conceal(self, text: str) -> str:
        if text in self.whole:
            return f"\0{self.whole.index(text)}\0"
        for number, secret in enumerate(self.in_urls, start=len(self.whole)):
            text = text.replace(secret, f"\0{number}\0")
        return text

    def reveal(self, text: str) -> str:
        return _REFERENCE.sub(lambda match: (*self.whole, *self.in_urls)[int(match[1])], text)


def rewritten(target: Target, rewrite: Callable[[str], str]) -> Target:
    """Pass each text of a target that may hold a secret through `conceal` or `reveal`."""
    return structs.replace(
        target,
        place=rewrite(target.place),
        endpoint_url=target.endpoint_url and rewrite(target.endpoint_url),
        options={name: rewrite(value) for name, value in target.options.items()},
    )
