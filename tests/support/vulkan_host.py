"""A small Vulkan application, which gives a SPIR-V module to the driver with no wgpu in between."""

import ctypes
import ctypes.util
import struct
from contextlib import ExitStack

import numpy as np

LOADER = ctypes.util.find_library("vulkan") or ctypes.util.find_library("vulkan-1")
_VERSION_1_1 = 1 << 22 | 1 << 12
_UNIFORM, _STORAGE = 6, 7  # descriptor types
_COMPUTE_QUEUE, _COMPUTE_STAGE, _COMPUTE_POINT = 0x2, 0x20, 1
_UNIFORM_OR_STORAGE_USAGE, _VISIBLE_AND_COHERENT = 0x30, 0x6
_SHADER_WRITE, _HOST_READ, _AFTER_COMPUTE, _BEFORE_HOST = 0x40, 0x2000, 0x800, 0x4000
# The `sType` of each structure, and the layout of what follows `pNext`.
_STRUCTURES = {
    "Application": (0, "PIPII"),
    "Instance": (1, "IPIPIP"),
    "Queue": (2, "IIIP"),
    "Device": (3, "IIPIPIPP"),
    "Submit": (4, "IPPIPIP"),
    "Memory": (5, "QI"),
    "Buffer": (12, "IQIIIP"),
    "ShaderModule": (16, "INP"),
    "ComputePipeline": (29, "I 0P IPIIQPP QQi"),
    "PipelineLayout": (30, "IIPIP"),
    "DescriptorSetLayout": (32, "IIP"),
    "DescriptorPool": (33, "IIIP"),
    "DescriptorSets": (34, "QIP"),
    "Write": (35, "QIIIIPPP"),
    "CommandPool": (39, "II"),
    "CommandBuffers": (40, "QII"),
    "Begin": (42, "IP"),
    "Barrier": (46, "II"),
}
_SHADER_STAGE_STRUCTURE = 18


def dispatch(adapter, binary, bindings, workgroups):
    """Runs a module once on the adapter of that name. `bindings` has an array for each number, changed in place."""
    with ExitStack() as cleanup:
        host = _Host(adapter, cleanup)
        buffers = {number: host.upload(array) for number, array in bindings.items()}
        host.run(binary, {number: buffer for number, (buffer, _) in buffers.items()}, workgroups)
        for number, (_, address) in buffers.items():
            ctypes.memmove(bindings[number].ctypes.data, address, bindings[number].nbytes)


class _Host:
    def __init__(self, adapter, cleanup):
        self.library, self.cleanup, self.kept = ctypes.CDLL(LOADER), cleanup, []
        application = self.info("Application", 0, 0, 0, 0, _VERSION_1_1)
        instance = self.make("CreateInstance", self.info("Instance", 0, application, 0, 0, 0, 0), 0)
        cleanup.callback(self.call, "DestroyInstance", instance, 0)
        adapters = self.query("EnumeratePhysicalDevices", instance, self.packed("I", 64)).view(np.uint64).tolist()
        self.adapter = next(each for each in adapters if self.name_of(each) == adapter)
        families = self.query("GetPhysicalDeviceQueueFamilyProperties", self.adapter, self.packed("I", 64))
        self.family = int(np.flatnonzero(families[::6] & _COMPUTE_QUEUE)[0])
        queue = self.info("Queue", 0, self.family, 1, self.packed("f", 1))
        features = self.pointer(self.query("GetPhysicalDeviceFeatures", self.adapter).tobytes())
        self.device = self.make("CreateDevice", self.adapter, self.info("Device", 0, 1, queue, 0, 0, 0, 0, features), 0)
        cleanup.callback(self.call, "DestroyDevice", self.device, 0)

    def name_of(self, adapter):
        return self.query("GetPhysicalDeviceProperties", adapter)[5:].tobytes().partition(b"\0")[0].decode()

    def pointer(self, data):
        self.kept.append(ctypes.create_string_buffer(data))
        return ctypes.addressof(self.kept[-1])

    def packed(self, layout, *fields):
        return self.pointer(struct.pack(f"{layout}0P", *fields))

    def info(self, name, *fields):
        type, layout = _STRUCTURES[name]
        return self.packed(f"IP{layout}", type, 0, *fields)

    def call(self, name, *arguments):
        return self.library[f"vk{name}"](*map(ctypes.c_uint64, arguments))

    def query(self, name, *arguments):
        """The words that a function writes through its last argument."""
        words = np.zeros(1024, np.uint32)
        self.call(name, *arguments, words.ctypes.data)
        return words

    def make(self, name, *arguments):
        handle = int(self.query(name, *arguments).view(np.uint64)[0])
        assert handle, f"vk{name} failed"
        return handle

    def create(self, kind, *fields):
        handle = self.make(f"Create{kind}", self.device, self.info(kind, *fields), 0)
        self.cleanup.callback(self.call, f"Destroy{kind}", self.device, handle, 0)
        return handle

    def upload(self, array):
        nbytes = array.nbytes + -array.nbytes % 16
        buffer = self.create("Buffer", 0, nbytes, _UNIFORM_OR_STORAGE_USAGE, 0, 0, 0)
        size, _, _, _, allowed = self.query("GetBufferMemoryRequirements", self.device, buffer)[:5].tolist()
        flags = self.query("GetPhysicalDeviceMemoryProperties", self.adapter)[1:65:2].tolist()
        type = next(k for k, has in enumerate(flags) if allowed >> k & 1 and not _VISIBLE_AND_COHERENT & ~has)
        memory = self.make("AllocateMemory", self.device, self.info("Memory", size, type), 0)
        self.cleanup.callback(self.call, "FreeMemory", self.device, memory, 0)
        assert self.call("BindBufferMemory", self.device, buffer, memory, 0) == 0
        address = self.make("MapMemory", self.device, memory, 0, size, 0)
        ctypes.memmove(address, array.ctypes.data, array.nbytes)
        return (buffer, 0, nbytes), address

    def describe(self, buffers):
        """A descriptor set that holds these, and a pipeline layout for it."""
        types = {number: _STORAGE if number else _UNIFORM for number in buffers}
        entries = b"".join(struct.pack("IIIIP", *binding, 1, _COMPUTE_STAGE, 0) for binding in types.items())
        layouts = self.packed("Q", self.create("DescriptorSetLayout", 0, len(types), self.pointer(entries)))
        pool = self.create("DescriptorPool", 0, 1, 2, self.packed("4I", _UNIFORM, 1, _STORAGE, len(types)))
        descriptors = self.make("AllocateDescriptorSets", self.device, self.info("DescriptorSets", pool, 1, layouts))
        for number, buffer in buffers.items():
            write = self.info("Write", descriptors, number, 0, 1, types[number], 0, self.packed("3Q", *buffer), 0)
            self.call("UpdateDescriptorSets", self.device, 1, write, 0, 0)
        return descriptors, self.create("PipelineLayout", 0, 1, layouts, 0, 0)

    def run(self, binary, buffers, workgroups):
        descriptors, layout = self.describe(buffers)
        module = self.create("ShaderModule", 0, len(binary), self.pointer(binary))
        stage = _SHADER_STAGE_STRUCTURE, 0, 0, _COMPUTE_STAGE, module, self.pointer(b"main"), 0
        recipe = self.info("ComputePipeline", 0, *stage, layout, 0, -1)
        pipeline = self.make("CreateComputePipelines", self.device, 0, 1, recipe, 0)
        self.cleanup.callback(self.call, "DestroyPipeline", self.device, pipeline, 0)
        pool = self.create("CommandPool", 0, self.family)
        commands = self.make("AllocateCommandBuffers", self.device, self.info("CommandBuffers", pool, 0, 1))
        self.call("BeginCommandBuffer", commands, self.info("Begin", 0, 0))
        self.call("CmdBindPipeline", commands, _COMPUTE_POINT, pipeline)
        self.call("CmdBindDescriptorSets", commands, _COMPUTE_POINT, layout, 0, 1, self.packed("Q", descriptors), 0, 0)
        self.call("CmdDispatch", commands, workgroups, 1, 1)
        barrier = self.info("Barrier", _SHADER_WRITE, _HOST_READ)
        self.call("CmdPipelineBarrier", commands, _AFTER_COMPUTE, _BEFORE_HOST, 0, 1, barrier, 0, 0, 0, 0)
        assert self.call("EndCommandBuffer", commands) == 0
        queue = self.make("GetDeviceQueue", self.device, self.family, 0)
        assert (
            self.call("QueueSubmit", queue, 1, self.info("Submit", 0, 0, 0, 1, self.packed("P", commands), 0, 0), 0)
            == 0
        )
        assert self.call("QueueWaitIdle", queue) == 0
