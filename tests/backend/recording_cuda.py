"""Takes the place of torch's CUDA streams, events and graphs, and records what is done to them.

It holds a capture to CUDA's rules: touching an event from outside it, or making the host wait,
raises and invalidates the capture.
"""

import contextlib
import itertools
import threading

import torch


class RecordingCuda:
    def __init__(self, monkeypatch):
        self.log = log = []
        self.capturing = None
        self.in_flight = set()  # contexts with work that the host has not waited for
        self._local = threading.local()
        handles, cuda = itertools.count(), self

        class Stream:
            def __init__(self):
                self.cuda_stream = next(handles)

            def wait_stream(self, other):
                log.append(("wait", self.cuda_stream, other.cuda_stream))

            def wait_event(self, event):
                if event.capture is not cuda.capturing:
                    cuda.forbid("waiting for an event across the edge of a capture")
                log.append(("wait for event", self.cuda_stream, event.stream))

        class Event:
            stream = capture = None
            covers = frozenset()

            def record(self, stream):
                self.stream, self.capture = stream.cuda_stream, cuda.capturing
                self.covers = {work for work in cuda.in_flight if work[1] == self.stream}
                log.append(("event", self.stream))

            def synchronize(self):
                if self.capture or cuda.capturing:
                    cuda.forbid("waiting for a captured event")
                contexts = {context for context, _ in self.covers}
                cuda.in_flight -= {work for work in cuda.in_flight if work[0] in contexts}
                log.append(("host waits",))

        class Graph:
            is_invalid = False

            def __init__(self):
                self.work = []

            def replay(self):
                log.append(("replay",))
                for context, execute in self.work:
                    cuda.in_flight.add((context, cuda.current_stream().cuda_stream))
                    execute()

        self.default = Stream()
        replacements = {
            "Stream": Stream,
            "Event": Event,
            "CUDAGraph": Graph,
            "default_stream": lambda: self.default,
            "current_stream": self.current_stream,
            "synchronize": self._synchronize,
            "empty_cache": lambda: log.append(("empty cache",)),
            "is_current_stream_capturing": lambda: self.capturing is not None,
            "device": lambda device: self._setting("device", device),
            "stream": lambda stream: self._setting("stream", stream),
            "graph": self._capture,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(
            torch.Tensor, "record_stream", lambda x, s: log.append(("keep", s.cuda_stream))
        )

    def current_stream(self):
        return getattr(self._local, "stream", None) or self.default

    def forbid(self, what):
        if self.capturing:
            self.capturing.is_invalid = True
        raise RuntimeError(f"CUDA error: {what} is not permitted")

    def _synchronize(self):
        if self.capturing:
            self.forbid("synchronising in a capture")
        self.in_flight.clear()
        self.log.append(("host waits",))

    @property
    def is_current(self):
        return getattr(self._local, "device", None) is not None

    @contextlib.contextmanager
    def _setting(self, name, value):
        before = getattr(self._local, name, None)
        setattr(self._local, name, value)
        try:
            yield
        finally:
            setattr(self._local, name, before)

    @contextlib.contextmanager
    def _capture(self, graph, stream=None, capture_error_mode="global"):
        assert stream is not self.default and self.capturing is None
        self._synchronize()
        before, self._local.stream = self.current_stream(), stream or torch.cuda.Stream()
        self.capturing = graph
        try:
            yield
        finally:
            self.capturing = None
            if graph.is_invalid:  # as in torch, this leaves the capture's stream current
                raise RuntimeError("CUDA error: operation failed due to an error during capture")
            self._local.stream = before
