"""The implementations that lcsdk is compared with, one module per framework."""
