"""Loaded models that pipelines share."""

import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary


@contextmanager
def show_loading(name: str) -> Iterator[None]:
    """Name the model that is loading, on a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    start = time.monotonic()
    print(f"Loading {name}...", file=sys.stderr, flush=True)
    yield
    print(f"Loaded {name} in {time.monotonic() - start:.1f} s.", file=sys.stderr, flush=True)


class ModelCache:
    """One entry for each model. A cache keeps alive the models that it returned, and shares them with its forks."""

    def __init__(self) -> None:
        self._shared_models: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._used_models: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def fork(self) -> ModelCache:
        """Return a cache that shares the models, and keeps none alive until it uses them."""
        other = ModelCache()
        other._shared_models, other._lock = self._shared_models, self._lock
        return other

    def get[Model](self, name: str, options: Hashable, load: Callable[[], Model]) -> Model:
        """Return the model `name` that was loaded with `options`, calling `load` if there is none."""
        with self._lock:
            if (model := self.find(name, options)) is None:
                with show_loading(name):
                    model = self._shared_models[name, options] = self._used_models[name, options] = load()
            return model

    def find(self, name: str, options: Hashable) -> Any:
        """Return the model if it is loaded, and otherwise None."""
        with self._lock:
            if (model := self._shared_models.get((name, options))) is not None:
                self._used_models[name, options] = model
            return model
