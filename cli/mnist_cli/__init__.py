"""`kubectl mnist`, the plugin: flags and display over `mnist_client`. See docs/plugin.md."""
