"""The progress bar's estimate of the time left."""

from rltrain.monitoring.display import Display


def test_the_time_left_leaves_out_the_first_update_of_a_resumed_run():
    display = Display(500, 1000, "return")
    for seconds, steps in [(0, 500), (60, 600), (62, 700), (64, 800)]:  # the first update compiles for a minute
        display.bar.get_time = lambda seconds=seconds: seconds
        display.progress(steps)
    assert display.seconds_left(800) == 4
