"""Every private name of wgpu's that the engine uses.

wgpu waits by waking a thread of its own to poll the device. That doubles the cost of a wait, and wgpu 29 can abort
the process when a device is polled from two threads. So the worker's one thread does all the polling.
"""

from typing import Any


class _NoThread:
    """Stands for wgpu's polling thread, and for the tokens that would keep it awake."""

    def get_token(self) -> "_NoThread":
        return self

    def set_done(self) -> None:
        pass

    def stop(self) -> None:
        pass


def take_over_polling(device: Any) -> None:
    """Stop wgpu's polling thread. From here on, its promises are kept only by `wait_for`."""
    device._poller.stop()
    device._poller = _NoThread()


def wait_for(device: Any) -> None:
    device._poll_wait()
