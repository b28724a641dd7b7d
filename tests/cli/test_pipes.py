import os
import signal
import threading

import pytest

from rankfold.io.streams import Source


@pytest.mark.skipif(os.name != "posix", reason="needs signals to threads")
def test_a_signal_to_another_thread_ends_the_wait_on_a_quiet_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    stopped, closed = threading.Event(), threading.Event()

    def feed():
        with pipe.open("wb", buffering=0) as file:
            file.write(b"1,2\n")
            stopped.wait(0.3)
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
            stopped.wait(10)
            closed.set()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    (feeder := threading.Thread(target=feed)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            Source(pipe).whole()
        assert not closed.is_set()
    finally:
        stopped.set()
        feeder.join()
        signal.signal(signal.SIGINT, before)
