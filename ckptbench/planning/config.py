"""One case's settings, put together from those that each part declares.

Code takes only the part that it reads, such as `TransferSettings` or `Shape`. The whole is for the
planner, and for the files that store a case: results, manifests and journals hold it as one table.
"""

from dataclasses import dataclass, fields, replace
from typing import Annotated, Self

from ckptbench.options.option import Option, options_of
from ckptbench.options.values import FLAG
from ckptbench.specs.drill import DrillOptions
from ckptbench.specs.engines import DcpOptions, LightningOptions, SafetensorsOptions
from ckptbench.specs.method import Method
from ckptbench.specs.schedule import Pace, Sampling
from ckptbench.specs.stores import FSSPEC
from ckptbench.specs.storesettings import StoreSettings, TransferSettings
from ckptbench.specs.ways import PREFETCH, SHARE
from ckptbench.workloads.shape import Contents, Shape


@dataclass(frozen=True, kw_only=True)
class Config(
    LightningOptions,
    SafetensorsOptions,
    DcpOptions,
    DrillOptions,
    TransferSettings,
    Sampling,
    Pace,
    Method,
    Shape,
    Contents,
    StoreSettings,
):
    """Its fields run from the last base to the first. Case ids name swept values in that order."""

    keep_data: Annotated[
        bool, Option(FLAG, "Leave the checkpoints on the target.", group="Schedule", effect="none")
    ] = False
    adapts: bool = False
    """Its warm-up chooses the concurrency and the part size."""
    load_concurrency: int | None = None
    load_part_size_bytes: int | None = None
    """What it has chosen for the loads. The usual fields then hold only for the saves."""

    @property
    def for_loads(self) -> Self:
        return replace(
            self,
            concurrency=self.load_concurrency or self.concurrency,
            part_size_bytes=self.load_part_size_bytes or self.part_size_bytes,
        )

    @property
    def is_held_back(self) -> bool:
        """Whether `native` must write each file serially, and so shows no ceiling."""
        return self.engine_spec.is_ceiling and self.store_kind is FSSPEC

    @property
    def is_a_ceiling(self) -> bool:
        return self.engine_spec.is_ceiling and not self.is_held_back

    @property
    def engine_entry(self) -> str:
        if self.stream and self.engine_spec.stream_entry:
            return self.engine_spec.stream_entry
        return self.engine_spec.entry

    @property
    def calls_torch_distributed(self) -> bool:
        """Whether the ranks need torch.distributed, in which each connects to every other."""
        spares_the_storage = self.safetensors_load in (PREFETCH.name, SHARE.name)
        return self.engine_spec.is_collective or spares_the_storage

    @property
    def is_subset(self) -> bool:
        """Whether the files of only some of a larger job's ranks are moved."""
        return bool(self.world_size) and not self.whole_job

    def without(self, *parts: type) -> Self:
        """Give the settings of some parts their defaults again."""
        defaults = {field.name: field.default for part in parts for field in fields(part)}
        return replace(self, **defaults)  # type: ignore[arg-type]

    def flat(self) -> dict[str, str | float | bool | None]:
        """Give every setting as one plain value, for a table's cell."""
        cells = {field.name: getattr(self, field.name) for field in fields(self)}
        for name, value in cells.items():
            if isinstance(value, tuple):
                cells[name] = " ".join(map(str, value)) or None
        return cells | {"client": self.client_spec.name}


SETTINGS = options_of(Config)
DRILL_FIELDS = tuple(options_of(DrillOptions))
READER_FIELDS = tuple(field for field, option in SETTINGS.items() if option.of_reader)
