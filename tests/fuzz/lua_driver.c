/* A Lua module that runs libFuzzer on a Lua function, and shows it which lines that function reaches. */
#include <lauxlib.h>
#include <lua.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerRunDriver(int *argc, char ***argv, int (*test)(const uint8_t *data, size_t size));
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);
/* NOLINTNEXTLINE(bugprone-reserved-identifier) */
void __sanitizer_cov_8bit_counters_init(uint8_t *start, uint8_t *end);

enum { EXERCISE = 1, MUTATE, FIRST_FLAG }; /* places among the arguments */
enum { COUNTER_BITS = 16 };

static lua_State *state;
static uint8_t counters[1 << COUNTER_BITS];
static uint32_t previous_line;

/* Counts steps from line to line, which tells a branch that is taken from one that is not. */
static void count_line(lua_State *lua, lua_Debug *place) {
    lua_getinfo(lua, "S", place);
    uint32_t line = (uint32_t)place->currentline;
    for (const char *letter = place->short_src; *letter; letter++)
        line = 31 * line + (uint8_t)*letter;
    line = line * 2654435761U >> (32 - COUNTER_BITS);
    uint8_t *counter = &counters[line ^ previous_line];
    *counter += *counter < UINT8_MAX;
    previous_line = line / 2;
}

/* libFuzzer keeps the input of a process that aborts. */
static void call_or_abort(int arguments) {
    if (lua_pcall(state, arguments, 1, 0) != 0) {
        fprintf(stderr, "%s\n", lua_tostring(state, -1));
        abort();
    }
}

static int exercise(const uint8_t *data, size_t size) {
    lua_pushvalue(state, EXERCISE);
    lua_pushlstring(state, (const char *)data, size);
    previous_line = 0;
    lua_sethook(state, count_line, LUA_MASKLINE, 0);
    call_or_abort(1);
    lua_sethook(state, NULL, 0, 0);
    lua_pop(state, 1);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
    lua_pushvalue(state, MUTATE);
    lua_pushlstring(state, (const char *)data, size);
    lua_pushnumber(state, seed);
    call_or_abort(2);
    size_t length = 0;
    const char *mutant = lua_tolstring(state, -1, &length);
    if (mutant && length <= most)
        memcpy(data, mutant, length); /* NOLINT(bugprone-not-null-terminated-result) */
    else
        length = LLVMFuzzerMutate(data, size, most);
    lua_pop(state, 1);
    return length;
}

/* fuzz(exercise, mutate, flags...) ends the process. `mutate(text, seed)` gives another text, or nil to leave
 * that to libFuzzer. */
static int fuzz(lua_State *lua) {
    int count = lua_gettop(lua) - FIRST_FLAG + 2;
    char **words = lua_newuserdata(lua, (size_t)(count + 1) * sizeof *words);
    words[0] = "vea";
    for (int word = 1; word < count; word++)
        words[word] = (char *)luaL_checkstring(lua, FIRST_FLAG + word - 1);
    words[count] = NULL;
    state = lua;
    __sanitizer_cov_8bit_counters_init(counters, counters + sizeof counters);
    exit(LLVMFuzzerRunDriver(&count, &words, exercise));
}

int luaopen_lua_driver(lua_State *lua) {
    lua_pushcfunction(lua, fuzz);
    return 1;
}
