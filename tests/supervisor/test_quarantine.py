from hypothesis import given
from hypothesis import strategies as st

from llm_python.contract.messages import PROGRESS_TOKENS
from llm_python.supervisor.quarantine import Quarantine


def run(count, poisoned, tokens_before_death):
    """Those found guilty and the number of deaths, when every group that runs a poisoned sequence dies."""
    quarantine, remaining, guilty, deaths = Quarantine(), dict.fromkeys(range(count), 500), [], 0

    def give_tokens(sequences):
        for sequence in sequences:
            quarantine.on_token(sequence)
            remaining[sequence] -= 1
            if not remaining[sequence]:
                quarantine.clear(sequence)
                del remaining[sequence]

    while remaining:
        running = [sequence for sequence in remaining if quarantine.allows(sequence)]
        assert running
        if not poisoned & set(running):
            give_tokens(running)
            continue
        for _ in range(tokens_before_death):
            give_tokens([sequence for sequence in running if sequence in remaining])
        deaths += 1
        if (found := quarantine.on_death([s for s in running if s in remaining])) is not None:
            guilty.append(found)
            quarantine.clear(found)
            del remaining[found]
    return guilty, deaths


@given(st.integers(1, 64), st.sets(st.integers(0, 63), max_size=3), st.integers(0, PROGRESS_TOKENS - 1))
def test_exactly_the_poisoned_fail_after_few_deaths(count, poisoned, tokens_before_death):
    poisoned &= set(range(count))
    guilty, deaths = run(count, poisoned, tokens_before_death)
    assert sorted(guilty) == sorted(poisoned)
    assert deaths <= len(poisoned) * (4 + count.bit_length())


def test_deaths_with_progress_between_them_accuse_nobody():
    quarantine = Quarantine()
    for _ in range(10):
        assert quarantine.on_death([7]) is None
        for _ in range(PROGRESS_TOKENS):
            quarantine.on_token(7)
