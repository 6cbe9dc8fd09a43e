--- `t:fake_quantize`. The core knows the formats, and checks a rounding.

local core = require "vea.base.core"
local field = require "vea.base.field"
local kinds = require "vea.tensors.kinds"
local object = require "vea.tensors.object"
local operands = require "vea.tensors.operands"

---@class vea.Tensor
local Tensor = object.Tensor

--- The values that the elements would have in a low-bit format, as f32 (or f64, where f32 is too narrow).
--- `rounding` is a format such as "e4m3", "int4" or "nf4", a standard such as "nvfp4" or "q4_0", or a table:
---   format     its name, or a codebook such as `{ -1, -0.3, 0.3, 1 }`
---   block      `{ a, b }`: the elements of the last two axes that share a scale; 0, the default, is all
---   scale      "f32", "e8m0", "none", or a float format such as "e4m3"
---   zero       true for a zero point, which is the default for "uint4" and the like
---   outliers   the share of each block that stays exact
---   rounding   "nearest" (the default), "zero" or "stochastic", which takes a `seed`
--- docs/recipes.md has the rest.
---@param rounding string|table
---@return vea.Tensor
function Tensor:fake_quantize(rounding)
    local shape, mixture = object.shape_of(object.layout(self)), operands.mix({ self }, 1)
    local is_wide = field.describe("rounding", rounding, 1, "fake_quantize").dtype == core.C.VEA_F64
    local result = object.new(shape, kinds.dtype_code(is_wide and "f64" or mixture.float))
    core.call(
        "vea_tensor_fake_quantize",
        field.struct(rounding),
        object.struct(result),
        operands.on_host(self)
    )
    return operands.sent_back(result, mixture)
end
