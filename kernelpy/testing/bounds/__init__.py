"""Works out how far a right result may differ between devices, from what the kernel computed."""
