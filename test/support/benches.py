"""Benches that go wrong, in a module that a worker's process can import."""

import os
import time

from itc_mlir.analysis.tuning.bench import Bench


class Unreliable(Bench):
    """Hangs on the recipe that is all in float, and dies on the one that is all in 16 bits."""

    def measure(self, recipe):
        if any(rule.get("float") and "module" not in rule for rule in recipe.rules):
            time.sleep(3600)
        if sum(rule.get("activation_bits") == 16 for rule in recipe.rules) > 1:
            os._exit(1)
        return super().measure(recipe)


class Mortal(Bench):
    """Takes down the first worker that is asked for sensitivities."""

    def sensitivities(self, recipe, with_effects):
        if not os.path.exists(marker := os.environ["MORTAL_MARKER"]):
            os.mkdir(marker)
            os._exit(1)
        return super().sensitivities(recipe, with_effects)
