"""Exact figures from made-up events, and rough ones from real jobs with known sleeps."""

import sys
from datetime import UTC, datetime

import msgspec
import pytest

from ckptbench.commands.record.case import recorded_case
from ckptbench.commands.record.page import answer, opening
from ckptbench.jobs.attempts import attempts_of
from ckptbench.jobs.events import Event, ProcessLog
from tests.support.jobs import MODEL_BYTES, codes, loop, recorded, recorded_loop

GIB = 2**30


class Rank:
    """Writes the events of a rank whose steps take a second."""

    def __init__(self, number=0, ranks=1, clock_s=0.0, rate=1.0, born=0.0):
        self.log, self.now, self.steps, self.step_end = ProcessLog(), born, 0, None
        self.at = lambda seconds: clock_s + rate * seconds
        host = f"host-{clock_s}"
        words = dict.fromkeys(("system", "cpu", "python"), "")
        ids = {"pid": 100 + number + int(born), "parent": 1, "clock": host, "host": host}
        self.add("process", **ids, **words, wall_offset=-3 * clock_s, cpus=1, memory_bytes=1)
        self.add(
            "identity",
            rank=number,
            world_size=ranks,
            parameters=7,
            device="cpu",
            born=self.at(born),
            first_step_end=self.at(born + 1),
            versions={},
        )
        self.add("end")

    def add(self, kind, **fields):
        self.log.add(msgspec.convert({"kind": kind, **fields}, Event))

    def train(self, steps, each_s=1.0):
        for _ in range(steps):
            self.now += each_s
            self.steps, self.step_end = self.steps + 1, self.at(self.now)
            if self.log.identity.rank == 0:
                self.add("steps", start=self.step_end, offsets_us=[0])

    def call(self, seconds, size_bytes=GIB, **fields):
        place = f"s3://bucket/run/{self.steps}/{self.log.identity.rank}"
        start, end = self.at(self.now), self.at(self.now + seconds)
        usual = {
            "number": len(self.log.calls),
            "name": "torch.save",
            "role": "save",
            "stack": "torch",
            "stacks": ["torch"],
            "place": place,
            "signature": None,
            "step": self.steps,
            "step_end": self.step_end,
            "job_step": None,
            "in_background": False,
            "is_pending": False,
            "has_failed": False,
            "start": start,
            "end": end,
            "data_end": end,
            "phases": {"writing": seconds},
            "files": {place: size_bytes} if size_bytes else {},
            "layouts": {},
            "changes": [],
            "cpu_s": 0,
            "duplicate_bytes": 0,
            "synced_bytes": 0,
        }
        self.add("call", **usual | fields)
        if not fields.get("in_background"):
            self.now += seconds

    def evaluate(self, seconds):
        self.add("evaluation", start=self.at(self.now), end=self.at(self.now + seconds))
        self.now += seconds


def case_of(*ranks):
    logs = [rank.log for rank in ranks]
    return recorded_case(attempts_of(logs), datetime.fromtimestamp(0, UTC), set())


def test_the_loss_is_the_stall_with_what_lies_before_and_behind_it_and_no_evaluation():
    rank = Rank()
    rank.train(10)
    for _ in range(3):
        rank.evaluate(30)
        rank.now += 2
        rank.call(5)
        rank.train(1)
        rank.train(3, each_s=2)
        rank.train(6)
    case = case_of(rank)
    for save in case.saves:
        assert (save.stall_s, save.lost_s, save.save_s) == (5, 10, 5)
        assert (save.recorded.outside_s, save.recorded.slowdown_s) == (2, 3)
    assert answer(case) == (
        "Your job (torch.save, 1 rank) loses 10 s at each checkpoint of 1 GiB, which is 20% of "
        "its time."
    )
    said = " ".join(block.text for block in opening(case))
    assert "Evaluation took 30 s beside 3 saves" in said and "could not be told apart" in said


def test_what_follows_a_save_in_evaluation_mode_is_lost_and_no_evaluation():
    rank = Rank()
    rank.train(5)
    rank.add("evaluation", start=rank.now, end=rank.now + 3 + 1 + 9, is_only_a_mode=True)
    rank.now += 3
    rank.call(1)
    rank.now += 9
    rank.train(5)
    [save] = case_of(rank).saves
    assert (save.recorded.evaluation_s, save.lost_s) == (3, 10)


def test_a_rare_slow_checkpoint_counts_in_full_and_a_last_export_not_at_all():
    rank = Rank()
    for seconds in (1, 1, 1, 37):
        rank.train(10)
        rank.call(seconds)
    rank.train(10)
    rank.call(100, 16 * GIB)
    assert (
        "loses 10 s on average (1 s to 37 s) at each checkpoint of 1 GiB, which is 50%"
        in answer(case_of(rank))
    )


def test_a_critic_that_steps_more_often_does_not_set_the_steps(cli):
    body = """
    critic = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
    def before_step(step):
        for _ in range(5):
            critic.step()
        torch.save(torch.ones(2**20), f"out/predictions-{step}.pt") if step == 10 else None
    def save(step):
        torch.save(model.state_dict(), f"out/{step}.pt")
    """
    _, case = recorded_loop(cli, body)
    assert (case["job"]["between_steps"], len(case["saves"])) == (4, 3)


def test_a_rank_that_waits_for_anothers_evaluation_does_not_wait_for_the_save():
    first, second = ranks = Rank(0, 2), Rank(1, 2)
    for rank in ranks:
        rank.train(5)
    first.evaluate(30)
    first.call(5)
    second.call(35)
    for rank in ranks:
        rank.train(5)
    [save] = case_of(*ranks).saves
    assert (save.stall_s, save.lost_s) == (5, 5)


@pytest.mark.parametrize("clock_s", [-1e6, 1e6])
def test_hosts_whose_clocks_are_apart_and_drift_give_the_same_figures(clock_s):
    ranks = Rank(0, 2), Rank(1, 2, clock_s, rate=1.0001)
    for rank, seconds in zip(ranks, (2, 4), strict=True):
        for _ in range(3):
            rank.train(20_000)
            rank.call(seconds)
            rank.now += 4 - seconds
        rank.train(1)
    case = case_of(*ranks)
    assert [save.save_s for save in case.saves] == pytest.approx([4] * 3, rel=0.001)
    assert case.payload_bytes == 2 * GIB and len(case.job.timeline) <= 2000


def test_a_wait_belongs_to_the_save_that_it_delays_and_the_last_one_to_none():
    rank, place = Rank(), None
    for _ in range(3):
        rank.train(4)
        if place:
            rank.call(2, 0, role="wait", place=place)
        rank.call(0.5, 0, is_pending=True)
        rank.call(6, in_background=True)
        place = rank.log.calls[-1].place
    rank.call(6, 0, role="wait", place=place)
    case = case_of(rank)
    assert [(save.stall_s, save.save_s) for save in case.saves] == [
        (0.5, 6.5),
        (2.5, 6.5),
        (2.5, 6.5),
    ]
    [warning] = case.warnings
    assert warning.message.startswith("In 2 of 3 saves, training waited 2 s for the save before")


def test_a_restart_is_another_attempt_and_a_torn_save_is_no_checkpoint():
    first, second = Rank(), Rank(born=100)
    for rank in (first, second):
        rank.train(4)
        rank.call(1)
        rank.call(1, place="s3://bucket/run/adam", files={"s3://bucket/run/adam": GIB})
        rank.train(4)
    first.call(1)
    first.log.has_ended = False
    case = case_of(second, first)
    assert [save.recorded.start_s for save in case.saves] == [4, 104]
    assert (case.job.unfinished_saves, case.job.steps, case.payload_bytes) == (1, 16, 2 * GIB)


def test_missing_ranks_are_named_and_make_no_single_writer():
    rank = Rank(0, 4)
    rank.train(4)
    rank.call(1)
    case = case_of(rank)
    [warning] = case.warnings
    assert warning.code == "partly-recorded" and "ranks 1, 2, 3" in warning.message
    assert "Rank 0" not in answer(case)


def test_a_real_job_with_sleeps_in_before_and_behind_its_saves(cli):
    body = """
    class Slow:
        def __reduce__(self):
            time.sleep(0.6)
            return int, ()
    def save(step):
        model.eval()
        time.sleep(1)
        model.train()
        time.sleep(0.4)
        torch.save({"model": model.state_dict(), "slow": Slow()}, f"out/{step}.pt")
        torch.save({"loss": 1}, f"out/log-{step}.pt")
    def before_step(step):
        time.sleep(0.5 if step % 8 == 2 and step > 8 else 0)
        torch.save(torch.ones(3), "out/sample.pt") if step == 5 else None
    """
    _, case = recorded_loop(cli, body, steps=22, every=8)
    assert (len(case["saves"]), case["job"]["other_saves"], case["files"]) == (2, 1, 2)
    for save in case["saves"]:
        parts = save["recorded"]
        assert 0.6 < save["stall_s"] < save["lost_s"] - 0.7 and parts["evaluation_s"] >= 1
        assert parts["outside_s"] > 0.2 and parts["slowdown_s"] > 0.4


def test_a_save_by_another_route_is_a_marked_slow_step(cli):
    body = """
    def save(step):
        time.sleep(0.3)
        file = os.open(f"out/{step}.bin", os.O_CREAT | os.O_WRONLY)
        os.write(file, model.weight.detach().numpy())
    def before_step(step):
        time.sleep(0.3 if step == 7 else 0)
    """
    done, case = recorded_loop(cli, body)
    assert [(save["step"], save["recorded"]["is_inferred"]) for save in case["saves"]] == [
        (4, True),
        (8, True),
        (12, True),
    ]
    assert case["payload_bytes"] == pytest.approx(MODEL_BYTES, rel=0.05)
    assert "No known call made 3 of the 3 saves" in done.stderr


def test_a_thread_of_the_jobs_own_saves_in_the_background_and_memory_is_seen(cli):
    body = """
    class Large:
        def __reduce__(self):
            held = b"x" * 2**28
            time.sleep(0.3)
            return int, ()
    def save(step):
        state = {"model": model.state_dict(), "large": Large()}
        threading.Thread(target=torch.save, args=(state, f"out/{step}.pt")).start()
    """
    _, case = recorded_loop(cli, body, steps=5, step_s=0.1)
    [save] = case["saves"]
    assert (case["config"]["strategy"], save["stall_s"]) == ("async", 0)
    assert save["recorded"]["host_rise_bytes"] == pytest.approx(2**28, rel=0.1)


def test_only_a_load_of_its_checkpoint_is_a_resume(cli):
    body = """
    torch.save(model.state_dict(), "pretrained.pt") if len(sys.argv) > 1 else None
    model.load_state_dict(torch.load("pretrained.pt"))
    if os.path.exists("out/4.pt"):
        model.load_state_dict(torch.load("out/4.pt"))
    def save(step):
        torch.save(model.state_dict(), f"out/{step}.pt")
    """
    (cli.folder / "make.py").write_text(
        "import torch; torch.save(torch.nn.Linear(1024, 1024).state_dict(), 'pretrained.pt')"
    )
    name = loop(cli, body, steps=5)
    _, case = recorded(cli, "sh", "-c", f"{sys.executable} make.py; {sys.executable} {name}")
    assert (case["loads"], len(case["saves"]), case["job"]["other_saves"]) == ([], 1, 1)
    _, case = recorded(cli, sys.executable, name)
    assert case["loads"][0]["read_bytes"] == pytest.approx(MODEL_BYTES, rel=0.05)


def test_a_job_with_no_optimizer_is_parted_where_a_name_repeats(cli):
    (cli.folder / "job.py").write_text(
        "import torch\nfor n in range(3):\n"
        "    for name in ('model', 'adam'): torch.save({'w': torch.ones(9999)}, f'{name}{n}.pt')"
    )
    done, case = recorded(cli, sys.executable, "job.py")
    assert [(save["step"], save["recorded"]["files"]) for save in case["saves"]] == [
        (1, 2),
        (2, 2),
        (3, 2),
    ]
    assert "no optimizer's step was seen" in done.stderr and "written-twice" not in codes(case)


def test_a_frequent_export_is_no_checkpoint_and_keeps_its_cost(cli):
    body = """
    optimizer = torch.optim.AdamW(model.parameters())
    def before_step(step):
        if step % 3 == 0:
            torch.save(model.state_dict(), "out/best.pt")
    def save(step):
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, f"out/{step}.pt")
    """
    done, case = recorded_loop(cli, body, steps=19, every=9)
    assert [save["step"] for save in case["saves"]] == [9, 18]
    assert [save["step"] for save in case["exports"]] == [2, 5, 8, 11, 14, 17]
    assert case["payload_bytes"] == pytest.approx(3 * MODEL_BYTES, rel=0.01)
    assert all(save["stall_s"] > 0 for save in case["exports"])
    assert "at each of 6 exports of 4.01 MiB" in done.stderr
