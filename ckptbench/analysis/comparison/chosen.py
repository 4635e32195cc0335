"""Which of a case's settings its user chose. The others followed from those."""

from dataclasses import replace

from ckptbench.analysis.caseruns import CaseRun
from ckptbench.analysis.schema import Case
from ckptbench.options.option import option_name
from ckptbench.planning.clients import usual_client
from ckptbench.planning.config import SETTINGS, Config
from ckptbench.planning.repeat import Options, setting_options, target_options
from ckptbench.planning.targets import Target
from ckptbench.planning.tuning import default_concurrency, part_size_bytes
from ckptbench.specs.engines import is_option_of_another


def options_of_case(run: CaseRun) -> Options:
    """Give the options that repeat a case. Where it has stored none, they are inferred."""
    if run.case.options is not None:
        return run.case.options
    config, usual = run.case.config, _unchosen(run.case)
    settings = {
        field: getattr(config, field)
        for field in SETTINGS
        if getattr(config, field) not in (getattr(usual, field), None) or field == "strategy"
        if not is_option_of_another(field, config.engine)
    }
    return _stored_target(run) | setting_options(settings)


def chosen_fields(run: CaseRun) -> set[str]:
    options = options_of_case(run)
    return {field for field in SETTINGS if option_name(field) in options}


def _unchosen(case: Case) -> Config:
    """Make the settings that would have followed from a case's store, engine and payload."""
    config, kind = case.config, case.config.store_kind
    unsized = replace(config, part_size_bytes=0)
    return Config(
        seed=config.seed,
        device=config.device,
        client=usual_client(config, kind).name,
        direct=kind.is_file_system and config.engine_spec.is_ceiling,
        concurrency=default_concurrency(kind, config.client),
        part_size_bytes=part_size_bytes(unsized, case.payload_bytes),
        layout="fsdp",
        tp=1,
        pp=1,
        ep=1,
        replicas=1,
    )


def _stored_target(run: CaseRun) -> Options:
    config, endpoint = run.case.config, run.case.storage.endpoint
    target = Target(
        name=config.target,
        backend=config.backend,
        place=run.path or "PLACE",
        endpoint_url=config.endpoint_url,
        options={"endpoint_urls": endpoint} if endpoint and "," in endpoint else {},
        sandbox=run.sandbox,
    )
    return target_options(target, endpoint)
