"""Takes the place of torch's CUDA streams, events and graphs, and records what is done to them."""

import contextlib
import itertools
import threading

import torch


class RecordingCuda:
    def __init__(self, monkeypatch):
        self.log = log = []
        self.capturing = None
        self._local = threading.local()
        handles = itertools.count()

        class Stream:
            def __init__(self):
                self.cuda_stream = next(handles)

            def wait_stream(self, other):
                log.append(("wait", self.cuda_stream, other.cuda_stream))

            def wait_event(self, event):
                log.append(("wait for event", self.cuda_stream, event.stream))

        class Event:
            stream = None

            def record(self, stream):
                self.stream = stream.cuda_stream
                log.append(("event", self.stream))

            def synchronize(self):
                log.append(("host waits",))

        class Graph:
            def replay(self):
                log.append(("replay",))
                self.work()

        self.default = Stream()
        replacements = {
            "Stream": Stream,
            "Event": Event,
            "CUDAGraph": Graph,
            "default_stream": lambda: self.default,
            "current_stream": lambda: getattr(self._local, "stream", None) or self.default,
            "synchronize": lambda: log.append(("host waits",)),
            "device": lambda device: self._setting("device", device),
            "stream": lambda stream: self._setting("stream", stream),
            "graph": self._capture,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(
            torch.Tensor, "record_stream", lambda x, s: log.append(("keep", s.cuda_stream))
        )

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
    def _capture(self, graph, stream, capture_error_mode):
        assert stream is not self.default
        self.capturing = graph
        try:
            yield
        finally:
            self.capturing = None
