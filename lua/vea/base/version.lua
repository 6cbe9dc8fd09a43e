--- Which vea this is.

return {
    version = "0.3.0",
    commit = require("vea.base.resources").read("commit"),
}
