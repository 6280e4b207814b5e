"""The numbers that the specifications of SPIR-V and GLSL.std.450 give to the things that we use."""

from __future__ import annotations

from enum import IntEnum

MAGIC, VERSION_1_3 = 0x07230203, 0x00010300
LOGICAL_ADDRESSING, GLSL450_MEMORY, COMPUTE_MODEL, LOCAL_SIZE_MODE = 0, 1, 5, 17
NO_CONTROL = 0  # no hints for a function, a branch or a loop


class Code(IntEnum):
    Name = 5
    MemberName = 6
    Extension = 10
    ExtInstImport = 11
    ExtInst = 12
    MemoryModel = 14
    EntryPoint = 15
    ExecutionMode = 16
    Capability = 17
    TypeVoid = 19
    TypeBool = 20
    TypeInt = 21
    TypeFloat = 22
    TypeVector = 23
    TypeArray = 28
    TypeRuntimeArray = 29
    TypeStruct = 30
    TypePointer = 32
    TypeFunction = 33
    ConstantTrue = 41
    ConstantFalse = 42
    Constant = 43
    ConstantComposite = 44
    Function = 54
    FunctionParameter = 55
    FunctionEnd = 56
    FunctionCall = 57
    Variable = 59
    Load = 61
    Store = 62
    AccessChain = 65
    Decorate = 71
    MemberDecorate = 72
    CompositeConstruct = 80
    CompositeExtract = 81
    ConvertFToU = 109
    ConvertFToS = 110
    ConvertSToF = 111
    ConvertUToF = 112
    UConvert = 113
    SConvert = 114
    FConvert = 115
    Bitcast = 124
    FNegate = 127
    IAdd = 128
    FAdd = 129
    ISub = 130
    FSub = 131
    IMul = 132
    FMul = 133
    UDiv = 134
    SDiv = 135
    FDiv = 136
    LogicalEqual = 164
    LogicalNotEqual = 165
    LogicalOr = 166
    LogicalAnd = 167
    LogicalNot = 168
    Select = 169
    IEqual = 170
    INotEqual = 171
    ULessThan = 176
    SLessThan = 177
    ULessThanEqual = 178
    SLessThanEqual = 179
    FOrdEqual = 180
    FOrdLessThan = 184
    FOrdLessThanEqual = 188
    ShiftRightLogical = 194
    ShiftRightArithmetic = 195
    ShiftLeftLogical = 196
    BitwiseOr = 197
    BitwiseXor = 198
    BitwiseAnd = 199
    Not = 200
    BitCount = 205
    ControlBarrier = 224
    AtomicLoad = 227
    AtomicStore = 228
    AtomicExchange = 229
    AtomicCompareExchange = 230
    AtomicIAdd = 234
    AtomicSMin = 236
    AtomicUMin = 237
    AtomicSMax = 238
    AtomicUMax = 239
    AtomicAnd = 240
    AtomicOr = 241
    AtomicXor = 242
    LoopMerge = 246
    SelectionMerge = 247
    Label = 248
    Branch = 249
    BranchConditional = 250
    Return = 253
    GroupNonUniformBallot = 339
    GroupNonUniformShuffle = 345
    AtomicFAddEXT = 6035


class Glsl(IntEnum):
    RoundEven = 2
    Trunc = 3
    FAbs = 4
    Floor = 8
    Ceil = 9
    Sin = 13
    Cos = 14
    Exp = 27
    Log = 28
    Exp2 = 29
    Log2 = 30
    Sqrt = 31
    UMin = 38
    SMin = 39
    UMax = 41
    SMax = 42
    Fma = 50
    PackHalf2x16 = 58
    UnpackHalf2x16 = 62
    FindILsb = 73
    FindUMsb = 75


class Capability(IntEnum):
    Shader = 1
    Float64 = 10
    Int64 = 11
    Int64Atomics = 12
    GroupNonUniformBallot = 64
    GroupNonUniformShuffle = 65
    AtomicFloat32AddEXT = 6033


class Storage(IntEnum):
    Input = 1
    Uniform = 2
    Workgroup = 4
    Private = 6
    Function = 7
    StorageBuffer = 12


class Decoration(IntEnum):
    Block = 2
    ArrayStride = 6
    BuiltIn = 11
    NonWritable = 24
    Binding = 33
    DescriptorSet = 34
    Offset = 35


class BuiltIn(IntEnum):
    NumWorkgroups = 24
    WorkgroupId = 26
    LocalInvocationIndex = 29


class Scope(IntEnum):
    Device = 1
    Workgroup = 2
    Subgroup = 3


class Semantics(IntEnum):
    Relaxed = 0
    AcquireRelease = 0x8
    UniformMemory = 0x40
    WorkgroupMemory = 0x100
