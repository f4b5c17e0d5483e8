"""The names under which peft puts a model's layers."""

BASE_LAYER = "base_layer"  # peft copies its weight's dtype, takes its norm and adds to it, so it is never raw
TRAINED_COPIES = "modules_to_save"  # a `ModuleDict`, with a copy of a module for each adapter to train
