from itc_mlir.support.targets import TARGETS, missing_features

RUNNABLE_TARGETS = [name for name, target in TARGETS.items() if not missing_features(target)]
