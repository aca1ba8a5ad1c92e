"""For projects that turn pytest's autoloading off, and load the plugin as ``accel.testing.plugin``."""

pytest_plugins = ["accel_hooks.pytest_plugin"]
