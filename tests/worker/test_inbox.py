import threading

from baton.inbox import Inbox

ROUNDS = 20_000  # a plain queue hangs in about one of 4,000


def test_a_wait_ends_though_its_time_is_over_before_it_begins():
    inbox, taken = Inbox(), []

    def take_in_turn():
        for _ in range(ROUNDS):
            inbox.put(print)
            taken.append((inbox.take(1e-9), inbox.take(1e-9)))

    thread = threading.Thread(target=take_in_turn, daemon=True)
    thread.start()
    thread.join(30)
    assert len(taken) == ROUNDS and set(taken) == {(print, None)}
