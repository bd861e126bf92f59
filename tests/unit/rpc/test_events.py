import threading

from mpirpc.rpc._threads.events import Wakeup


def ends(work):
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(60)
    return not thread.is_alive()


def test_rings_that_come_first_end_the_next_sleep():
    wakeup = Wakeup()
    wakeup.ring()
    wakeup.ring()
    assert ends(lambda: wakeup.sleep(None))


def test_a_sleep_ends_even_if_its_time_is_up_before_it_begins():
    wakeup = Wakeup()

    def nap_often():
        for _ in range(2000):
            wakeup.ring()
            wakeup.sleep(1e-9)
            wakeup.sleep(1e-9)

    assert ends(nap_often)
