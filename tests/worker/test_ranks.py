import subprocess
import sys

RANK = """
import sys, torch
from llm_python.worker.ranks import RankGroup
rank = int(sys.argv[1])
group = RankGroup(rank, 2, sys.argv[2], torch.device("cpu"), lambda: None, exact=False)
print("sum:", group.sum(torch.tensor([1.0, 2.0]) * 10**rank).tolist())
"""


def test_the_all_reduce_that_gpus_use_by_default_gives_every_rank_the_sum(tmp_path):
    commands = [[sys.executable, "-c", RANK, str(rank), (tmp_path / "store").as_uri()] for rank in range(2)]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        assert [rank.communicate(timeout=300)[0].splitlines()[-1] for rank in ranks] == ["sum: [11.0, 22.0]"] * 2
    finally:
        for rank in ranks:
            rank.kill()
