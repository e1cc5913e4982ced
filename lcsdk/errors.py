"""Exception classes. Each message names the cause and the remedy."""


class Error(Exception):
    """The base class of every lcsdk exception."""


class SettingError(Error, ValueError):
    """An option is missing, has an invalid value, or conflicts with another."""


class InputError(Error, ValueError):
    """An array or dataset has an invalid type, shape or content."""


class ImageError(InputError):
    """An image cannot be read."""


class ModelError(Error):
    """A model, bundle or label file cannot be used."""


class EmbeddingModelError(ModelError):
    """A model that was given as a classifier outputs an embedding."""


class DeviceError(Error):
    """The device cannot run the model."""


class NotBuiltError(DeviceError):
    """No engine is cached and build=False. Even device="auto" raises it, so it is never hidden."""


class EngineError(DeviceError):
    """A built engine is incompatible with this device or model; rebuilding may fix it."""


class StorageError(Error):
    """A file cannot be written."""


class SourceError(Error):
    """A video, camera or URL cannot be opened, or has failed."""
