"""Real processes on loopback, which stay up from one test to the next."""

import datetime
import multiprocessing
import os
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

SECONDS = 120


def _join(rank, size, meeting):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting, datetime.timedelta(seconds=SECONDS / 2), size, rank)


def _serve(connection, *place):
    _join(*place)
    while True:
        function, args = connection.recv()
        torch.manual_seed(0)
        try:
            function(*args)
        except BaseException:
            connection.send(f"rank {place[0]}: {traceback.format_exc()}")
        else:
            connection.send("")


class Ranks:
    """`ranks(function, *args)` runs it on each rank. A failure or a hang ends them all."""

    def __init__(self, size):
        self.size, self._processes, self._folder = size, {}, None

    def __call__(self, function, *args):
        if not self._processes:
            self._start()
        waiting = list(self._processes)
        for connection in waiting:
            connection.send((function, args))
        while waiting:
            ready = multiprocessing.connection.wait(waiting, SECONDS)
            failures = [connection.recv() for connection in ready] or ["a rank hangs"]
            if any(failures):
                self.stop()
                raise AssertionError("\n".join(failures))
            waiting = [connection for connection in waiting if connection not in ready]

    def _start(self):
        self._folder, context = tempfile.TemporaryDirectory(), multiprocessing.get_context("spawn")
        meeting = Path(self._folder.name, "store").as_uri()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, self.size, meeting))
            process.start()
            self._processes[ours] = process

    def stop(self):
        while self._processes:
            process = self._processes.popitem()[1]
            process.kill()
            process.join()
        if self._folder is not None:
            self._folder.cleanup()
