"""Benches for tests, in a module that a worker's process can import."""

import os
import time
from dataclasses import replace

from itc_mlir.analysis.tuning.bench import Bench
from itc_mlir.transforms.quantization.layers import find_layers


class Priced(Bench):
    """Gives each layer a fixed price, since the clock would pick another winner on another CPU."""

    def measure(self, recipe):
        measured = super().measure(recipe)
        settings = {layer.name: recipe.settings_of(layer) for layer in find_layers(self._module)}
        prices = {name: 1e-6 * _price(settings[name]) for name in measured.layer_seconds}
        assert prices.keys() == settings.keys()
        return replace(measured, seconds=sum(prices.values()), layer_seconds=prices)


def _price(settings):
    return 4 if settings.float else settings.activation_bits / 8 + settings.is_dynamic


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
