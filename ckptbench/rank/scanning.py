"""A rank of `verify` under a launcher, which reads its share of the files. It needs no torch."""

import msgspec

from ckptbench.errors import UsageError
from ckptbench.integrity.orders import ScanOrder
from ckptbench.integrity.reader import Reader
from ckptbench.integrity.scan import scan
from ckptbench.launch.link import Link
from ckptbench.planning.secrets import rewritten
from ckptbench.transfer.store import open_store


def main(link: Link, payload: bytes) -> None:
    order = msgspec.json.decode(payload, type=ScanOrder)
    location, files = (
        rewritten(order.location, link.secrets.reveal),
        order.files_by_rank[link.seat.rank],
    )
    with link.working("reading"), open_store(location, order.settings, link.meter) as store:
        reports = scan(Reader(store), files, is_quick=order.is_quick)
        if store.file_system and not store.backend.exists(""):
            raise UsageError(f"its host does not have {location.shown}; give --launcher local")
    link.report((link.seat.rank, link.meter.moved().size_bytes, reports))
