--- How a causal problem becomes the steps of a cache.

local pages = require "vea.cache.pages"
local pattern = require "vea.attention.pattern"

--- Of one batch entry. Its first queries see no key if there are more queries than keys.
---@class vea.Course
---@field prompt integer the keys that are appended before the first step
---@field first_row integer
---@field rows integer from that one on

--- One step of one batch entry.
---@class vea.CourseStep
---@field rows integer[]
---@field keys? integer[] those that it appends
---@field coded integer the keys that it reads as codes

local M = {}

--- Why a cache cannot run a pattern, beyond the features that it lacks; nil if it can.
---@param subject vea.Patterned
---@return string?
function M.obstacle(subject)
    local hides_later_keys = subject.causal or subject.window and subject.window[2] == 0
    if not hides_later_keys and subject.sizes.q_len > 1 then
        return 'takes causal problems only: give causal = "bottom_right", or one query'
    end
    for batch = 0, subject.causal == "top_left" and subject.sizes.batch - 1 or -1 do
        local sequence = pattern.sequences(subject, batch)[1]
        if sequence.rows[2] > sequence.keys[2] and sequence.keys[2] > 0 then
            return 'does not take causal = "top_left" with more queries than keys'
        end
    end
end

---@param problem vea.Patterned
---@param batch integer
---@param chunk integer|"stored"
---@return vea.Course
function M.course(problem, batch, chunk)
    local sequence = pattern.sequences(problem, batch)[1]
    local queries, keys = sequence.rows[2], sequence.keys[2]
    keys = problem.causal == "top_left" and math.min(keys, queries) or keys
    if chunk == "stored" then
        return { prompt = keys, first_row = 0, rows = queries }
    end
    local rows = math.min(queries, keys)
    return { prompt = keys - rows, first_row = queries - rows, rows = rows }
end

--- The step that follows `done` rows. It has none once the course is over.
---@param course vea.Course
---@param chunk integer|"stored"
---@param done integer
---@return vea.CourseStep
function M.step(course, chunk, done)
    if chunk == "stored" then
        return { rows = { 0, course.rows }, coded = pages.coded(course.prompt) }
    end
    local from, to = math.min(done, course.rows), math.min(done + chunk, course.rows)
    return {
        rows = { course.first_row + from, course.first_row + to },
        keys = { course.prompt + from, course.prompt + to },
        coded = pages.coded(course.prompt + to, course.prompt + from),
    }
end

--- The rows of the tensors that each step is given.
---@param problem vea.Patterned
---@param chunk integer|"stored"
---@return integer
function M.width(problem, chunk)
    return chunk == "stored" and problem.sizes.q_len or math.min(chunk --[[@as integer]], problem.sizes.q_len)
end

return M
