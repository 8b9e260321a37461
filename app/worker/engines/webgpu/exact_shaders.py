"""Builds the shaders of the exact operations, and dispatches them in pieces that no driver takes for a hang."""

from pathlib import Path

from ....protocol.ops import exact as recipe
from .functions import number
from .queue import MAX_DISPATCHES, Queue
from .shaders import THREADS, Shader
from .views import View

# In one dispatch, counted in terms of a wide accumulator, each some 100 integer instructions. Windows resets a GPU
# that stays busy for two seconds.
MAX_WORK = 2**26


def wgsl(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def _constants() -> str:
    def word(value: float) -> str:
        return f"{number(value, 'f').bits:#x}u"

    names = "LOG2_E ROUNDER LN2_HIGH LN2_LOW EXP_TINY TANH_TINY TANH_LARGEST".split()
    values = {name: word(getattr(recipe, name)) for name in names}
    values["EXP_LOWEST"], values["EXP_HIGHEST"] = map(word, recipe.EXP_RANGE)
    values["SERIES"], values["TERMS"] = f"array({', '.join(map(word, recipe.SERIES))})", str(len(recipe.SERIES))
    return "".join(f"const RECIPE_{name} = {value};\n" for name, value in values.items())


ARITHMETIC = _constants() + wgsl("exact.wgsl")


class ExactShader(Shader):
    """A shader that reads computed arrays as words. Its body does one task, whose number is `task`."""

    def __init__(self, shape: tuple[int, ...], target: View, library: str) -> None:
        assert target.storage is not None
        super().__init__(shape, target.storage)
        self._library = library

    def words(self, view: View) -> str:
        assert view.storage is not None
        return self.buffer(view.storage)

    def run_tasks(self, queue: Queue, tasks: int, work: int, *lines: str) -> None:
        """Run the lines once for each task, in dispatches of bounded work. `work` is that of one task."""
        slot, first, count = len(self._words), self.parameter(0), self.parameter(0)
        body = "\n".join([f"if thread >= {count} {{ return; }}", f"let task = {first} + thread;", *lines])
        most = max(1, MAX_WORK // work)
        for start in range(0, tasks, most):
            threads = min(most, tasks - start)
            self._words[slot : slot + 2] = start, threads
            self.run(queue, body, -(-threads // THREADS), self._library)
            if threads * work > MAX_WORK // MAX_DISPATCHES:  # the driver times a whole submission
                queue.submit()
