"""One folder for each kind of device: an emitter that needs no device, and the device itself."""
