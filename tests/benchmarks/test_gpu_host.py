"""The benchmarks of whether the host keeps up with a GPU, for what they show apart from time."""

from benchmarks import delivery, planning


def test_256_streams_at_a_gpus_pace_arrive_whole_and_in_order():
    assert delivery.measure(tokens=100)["streams whole and in order"] == 256


def test_the_planning_benchmark_reaches_steps_of_256_decodes():
    assert len(planning.measure()) == 1000
