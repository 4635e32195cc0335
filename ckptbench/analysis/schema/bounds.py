"""The bounds on a result's numbers, so that a damaged file is refused as it is read."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta

Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Offset = Annotated[float, Meta(ge=-1e9, le=1e9)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


Moment = Annotated[datetime, Meta(tz=True)]
