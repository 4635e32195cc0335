"""Match new results with their baselines and budgets, and reach one verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from ckptbench.analysis.caseruns import (
    CaseRun,
    case_runs,
    check_patterns,
    distinct_names,
    matches,
    refuse_sandbox,
)
from ckptbench.analysis.caveats import UNOFFICIAL, caveat_line
from ckptbench.analysis.comparison.axes import labels_of
from ckptbench.analysis.comparison.identity import definition, differences, frozen, surroundings
from ckptbench.analysis.comparison.totals import totals_if_spiky
from ckptbench.analysis.figures.metrics import GATED, METRICS, Metric
from ckptbench.analysis.schema import Result
from ckptbench.analysis.warnings import warning_kind
from ckptbench.commands.gate.history import History
from ckptbench.commands.gate.rules import DEFAULT_MAX_SLOWDOWN, Rules
from ckptbench.commands.gate.slowdown import MAX_RUNS, MIN_RUNS, Trial, judge_trials
from ckptbench.commands.gate.verdicts import WORK_CHANGED, Against, Check, Outcome, Verdict
from ckptbench.errors import GATE_EXIT_CODE, UsageError
from ckptbench.units import counted
from ckptbench.workloads.mlperf import is_mlperf_preset

Sources = Sequence[Sequence[Result]]
Repeats = list[CaseRun]
"""The sound candidate runs of one piece of work."""
_DEFAULTS_OF_FRAMEWORKS = {"client", "sync_in_stall", "dcp_plan_cache", "dcp_stager"}


def judge(
    candidates: Sequence[Result],
    rules: Rules,
    baseline: Sources | None = None,
    pinned: Sources | None = None,
) -> Outcome:
    if baseline is None and pinned is None and not rules.budget:
        raise UsageError("there is nothing to check against: give --baseline, --pinned or --budget")
    runs = [run for run in case_runs(candidates) if matches(run.case.id, rules.case)]
    if not rules.allow_sandbox:
        refuse_sandbox(runs)
    outcome = Outcome(verdict="pass", exit_code=0, checks=list(_faults(candidates, runs)))
    failed = bool(outcome.checks)
    references: dict[Against, Sources | None] = {"history": baseline, "pinned": pinned}
    if not failed:
        stored = [r for sources in (baseline, pinned) for each in sources or () for r in each]
        check_patterns(rules.case, case_runs([*candidates, *stored]))
        _check_metrics(rules.metric, runs)
    if rules.strict:
        outcome.checks += _unverified(runs)
    groups: dict[object, Repeats] = {}
    for run in (run for run in runs if not run.fault):
        groups.setdefault((run.case.id, frozen(definition(run))), []).append(run)

    compared_nothing = False
    for against, sources in references.items():
        if sources is not None:
            history = History(sources, candidates, rules.case)
            checks = _against(history, against, list(groups.values()), runs, rules, outcome)
            forgiven = against == "history" and (rules.accept or outcome.started_history)
            if not forgiven and not any(check.rule for check in checks):
                compared_nothing = True
            outcome.checks += checks
    outcome.checks += _budgets(list(groups.values()), rules, excused=failed)
    if not runs and not outcome.checks:
        raise UsageError("these results hold no case to check")
    _conclude(outcome, rules, compared_nothing)
    outcome.notes += _doubts(runs)
    young = any(c.against == "history" and 0 < c.baseline_runs < MIN_RUNS for c in outcome.checks)
    if young and rules.threshold > DEFAULT_MAX_SLOWDOWN and not outcome.exit_code:
        outcome.notes.append(
            f"With fewer than {MIN_RUNS} baseline runs there is no t-test, so any slowdown up to "
            f"{rules.threshold:.0%} passes. --fail-above sets a limit that loosens nothing."
        )
    return outcome


def _labels(groups: Sequence[Repeats]) -> list[str | None]:
    """Tell apart the groups that have one id, by what differs."""
    runs = [group[-1] for group in groups]
    labels: list[str | None] = [None] * len(runs)
    for case_id in {run.case.id for run in runs}:
        twins = {index: run for index, run in enumerate(runs) if run.case.id == case_id}
        if len(twins) > 1:
            for index, text in zip(twins, labels_of(list(twins.values())), strict=True):
                labels[index] = text if text.startswith(case_id) else f"{case_id} ({text})"
    return labels


def _faults(candidates: Sequence[Result], runs: Sequence[CaseRun]) -> Iterator[Check]:
    for run, name in zip(runs, distinct_names(runs), strict=True):
        if reason := run.fault or run.missed_deadline:
            label = None if name == run.case.id else name
            diverged = (each.compared for each in run.case.faults if each.outcome == "diverged")
            steps = max(diverged, key=len, default=[])
            yield Check(
                case=run.case.id,
                label=label,
                against="run",
                verdict="failed",
                reason=reason,
                compared=steps,
            )
    for result in candidates:
        explained = any(run.fault for run in runs if run.result is result)
        if (result.status != "ok" or result.exit_code) and not explained:
            reason = f"{result.status}: {result.error or f'exit code {result.exit_code}'}"
            yield Check(case=f"run {result.run_id}", against="run", verdict="failed", reason=reason)


def _unverified(runs: Sequence[CaseRun]) -> Iterator[Check]:
    for run in (run for run in runs if not run.fault and not run.case.config.has_loads):
        which = "some of its saves" if run.case.loads else "its saves"
        reason = f"{which} were never read back, which --strict does not allow"
        yield Check(case=run.case.id, against="run", verdict="failed", reason=reason)


def _doubts(runs: Sequence[CaseRun]) -> list[str]:
    """Repeat the warnings that a figure flatters the storage, since a pass would hide them."""
    warnings = (warning for run in runs for warning in run.case.warnings)
    notes = [f"Warning: {w.message}" for w in warnings if warning_kind(w.code).flatters]
    if any(is_mlperf_preset(run.case.config.workload) for run in runs):
        notes.append(caveat_line([UNOFFICIAL]))
    return list(dict.fromkeys(notes))


def _check_metrics(names: Sequence[str], runs: Sequence[CaseRun]) -> None:
    for name in names:
        if runs and all(METRICS[name].cost(run.case) is None for run in runs):
            raise UsageError(f"--metric {name}: none of these cases measured it")


def _against(
    history: History,
    against: Against,
    groups: Sequence[Repeats],
    runs: Sequence[CaseRun],
    rules: Rules,
    outcome: Outcome,
) -> list[Check]:
    if history.unfit:
        outcome.notes.append(
            "These runs failed or had injected faults, and are not used as a baseline: "
            f"{counted(history.unfit, 'run')}."
        )
    if not history and against == "history" and rules.init:
        outcome.started_history = True
        return []
    if not history and not (against == "history" and rules.accept and history.held):
        if not outcome.checks:
            raise _empty(history, against)
        return []
    ids = {run.case.id for run in runs}
    gone = [run for run in history.expected() if run.case.id not in ids]
    trials: list[Trial] = []
    checks: list[Check] = []
    for group, label in zip(groups, _labels(groups), strict=True):
        run, past = group[-1], history.of(group[-1].case.id)
        work = definition(run)
        comparable = [each for each in past if definition(each) == work][:MAX_RUNS]
        if not comparable:
            checks.append(_incomparable(run, past, gone or history.expected(), against))
            checks[-1].label = label
            continue
        if changed := differences(surroundings(comparable[0]), surroundings(run)):
            outcome.differences.setdefault(run.case.id, changed)
        for each in _trials(group, comparable, against, rules):
            if isinstance(each, Trial):
                trials.append(replace(each, label=label))
            else:
                checks.append(structs.replace(each, label=label))
    # With no case in common, these are results of other work, and nothing has vanished.
    verdict: Verdict = "failed" if trials or not runs else "incomparable"
    reason = "the baseline has this case, and the new results do not"
    vanished = [
        Check(case=r.case.id, against=against, verdict=verdict, reason=reason) for r in gone
    ]
    return judge_trials(trials, rules) + checks + vanished


def _empty(history: History, against: Against) -> UsageError:
    name = "the baseline" if against == "history" else "the pinned reference"
    if history.own:
        return UsageError(f"{name} holds no other run, and a run is never its own baseline")
    cause = "only failed or fault-injected runs" if history.unfit else "no run of these cases"
    advice = "; --init starts a history" if against == "history" else ""
    return UsageError(f"{name} holds {cause}{advice}")


def _trials(
    group: Repeats, baseline: Sequence[CaseRun], against: Against, rules: Rules
) -> Iterator[Trial | Check]:
    case = group[-1].case
    for metric in [METRICS[name] for name in rules.metric] or _gated([*baseline, *group]):
        before, after = (
            [cost for run in runs if (cost := metric.lasting_cost(run.case)) is not None]
            for runs in (baseline, group)
        )
        if before and after:
            totals = totals_if_spiky(metric, group, baseline)
            yield Trial(case, metric, against, before, after, totals)
        elif before or after:
            yield Check(
                case=case.id,
                metric=metric.name,
                against=against,
                verdict="failed" if before else "incomparable",
                reason=f"the {'new run' if before else 'baseline'} did not measure it",
            )


def _gated(runs: Sequence[CaseRun]) -> Sequence[Metric]:
    """Pick the default metrics. Of recordings, take only what the job decides in every one."""
    if not runs[-1].case.job:
        return GATED
    names = ["stall_s", "lost_s"]
    if not any(run.warns("engine-unsynced") for run in runs):  # Or the kernel's timer decides it.
        names.append("save_s")
    metrics = [METRICS[name] for name in names]
    return [metric for metric in metrics if all(metric.cost(run.case) for run in runs)]


def _incomparable(
    run: CaseRun, past: Sequence[CaseRun], others: Sequence[CaseRun], against: Against
) -> Check:
    """Names the differences from the case's own past, or else from the most similar case."""
    check = Check(case=run.case.id, against=against, verdict="incomparable")
    check.reason = WORK_CHANGED if past else "the baseline has no such case"
    work = definition(run)
    if nearby := past or others:
        nearest = min(nearby, key=lambda other: len(differences(definition(other), work)))
        check.differences = differences(definition(nearest), work)
        check.reason += "" if past else f"; the nearest is {nearest.case.id}"
        changed = {each.setting for each in check.differences}
        is_old = past and nearest.case.options is None
        if is_old and "client" in changed and run.case.config.client_spec.is_for_the_ceiling:
            check.reason += (
                ", as native now takes a faster client by default. Give --accept REASON once, or "
                f"measure with --client {nearest.case.config.client_spec.name}"
            )
        elif is_old and changed & _DEFAULTS_OF_FRAMEWORKS:
            check.reason += (
                ", as release 1.1 tuned a framework that now runs with its own defaults. Give "
                "--accept REASON once, or measure with the baseline's settings"
            )
    return check


def _budgets(groups: Sequence[Repeats], rules: Rules, *, excused: bool) -> Iterator[Check]:
    """Each store is held to a budget by itself, so that a fast one cannot hide a slow one."""
    by_store: dict[object, Repeats] = {}
    for number, group in enumerate(groups):
        for run in group:
            by_store.setdefault((number, run.place), []).append(run)
    labelled = list(zip(by_store.values(), _labels(list(by_store.values())), strict=True))
    for budget in rules.budget:
        checks = [
            structs.replace(check, label=label)
            for group, label in labelled
            if matches(group[0].case.id, budget.cases) and (check := budget.check(group))
        ]
        if not checks and not excused:
            raise UsageError(f"--budget '{budget.text}' fits no case that measured {budget.metric}")
        yield from checks


def _conclude(outcome: Outcome, rules: Rules, compared_nothing: bool) -> None:
    failing: list[Verdict] = ["failed", "regression"]
    if rules.strict:
        failing += ["inconclusive"] if compared_nothing else ["inconclusive", "incomparable"]
    for check in outcome.checks:
        accepted = rules.accept is not None and check.against == "history"
        check.fails = check.verdict in failing and not accepted
    fatal = {check.verdict for check in outcome.checks if check.fails}
    if fatal:
        outcome.verdict = next(verdict for verdict in failing if verdict in fatal)
        outcome.exit_code = GATE_EXIT_CODE
    elif compared_nothing:
        outcome.verdict, outcome.exit_code = "incomparable", UsageError.exit_code
        for check in outcome.checks:
            check.fails = check.verdict == "incomparable"
    else:
        outcome.accepted = rules.accept
        seen = {check.verdict for check in outcome.checks}
        milder: tuple[Verdict, ...] = () if rules.accept else ("inconclusive", "improved")
        outcome.verdict = next((verdict for verdict in milder if verdict in seen), "pass")
