"""Things that go wrong inside a worker, a small model to which they happen, and ways to watch."""

import contextlib
import ctypes
import faulthandler
import os
import resource
import signal
import threading
import time

import psutil
import torch

COUNT, VICTIM = 12, 7


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the awaited condition never held"
        time.sleep(0.01)
    return found


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def supervisor_of(fleet):
    return psutil.Process(fleet.map(lambda _: os.getppid(), [0])[0])


def kill_workers(supervisor):
    workers = supervisor.children()
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
    until(lambda: not any(running(worker.pid) for worker in workers))


def once(marker, action):
    """`action`, but only the first time that any process gets here."""

    def first_time():
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            return
        action()

    return first_time


def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def leave_no_core():
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def segfault():
    leave_no_core()
    ctypes.string_at(0)


def abort():
    leave_no_core()
    os.abort()


def hold_the_gil():
    """For ever, in C, deaf to signals."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.PyDLL(None).pause()


def die_while_writing(prefix):
    """An action after which the worker writes nonsense for the sample's results, and dies.

    The nonsense goes to the rows (prefix "r") or into the worker's sum (prefix "w").
    """

    def action():
        from lossfleet.loss_workers.evaluate.writer import Writer

        real = Writer.write

        def write(self, unit, output, gradients, fields):
            spoilt = {key: 1e9 + each for key, each in gradients.items() if key[0] == prefix}
            real(self, unit, output, spoilt, fields)
            sigkill()

        Writer.write = write

    return action


def die_after_the_report():
    from lossfleet.loss_workers.evaluate.writer import Mailbox

    real = Mailbox.seal
    Mailbox.seal = lambda self: threading.Timer(0.002, sigkill).start() or real(self)


def signal_of(x, index, weight, forward=None, backward=None):
    """One sample. The victim runs `forward`, and `backward` once `weight` has had its share."""
    if index == VICTIM and forward:
        forward()
    hidden = x * 2
    if index == VICTIM and backward and hidden.requires_grad:
        hidden.register_hook(lambda _: backward())
    return (hidden * weight).tanh()


def cost_of(*sample, **shared):
    return signal_of(*sample, **shared).square().mean()


def in_a_loop(fn, keep=range(COUNT)):
    return lambda x, index, **shared: torch.stack([fn(x[at], index[at], **shared) for at in keep])


def train(call, between=lambda: None, **mishap):
    """The output and both gradients. The rows are wide enough to travel in shared memory."""
    generator = torch.Generator().manual_seed(1)
    x, weight = (
        torch.randn(*shape, generator=generator, dtype=torch.float64).requires_grad_()
        for shape in [(COUNT, 5000), (5000,)]
    )
    output = call(x, range(COUNT), weight=weight, **mishap)
    between()
    output.sum().backward()
    return output.detach(), x.grad, weight.grad


def assert_same_training(found, expected):
    """Only the sum over samples may differ, and only by rounding."""
    torch.testing.assert_close(found[1], expected[1], rtol=0, atol=0)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)
