/* Telling what a file holds from its contents, so that a write replaces only its like. libvea.so links no
 * JSON library, and a results file may have a gigabyte, so `format` is found by a scan that stops there. */
#include "system/file_kind.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

enum { START_BYTES = 4096, WORD_BYTES = 32, ZIP_NAME_AT = 30, ZIP_NAME_LENGTH_AT = 26 };

typedef enum { ELSEWHERE, IN_JSON, IN_SAFETENSORS } format_place;

static const struct {
    const char *name, *phrase;
    format_place place;
    const char *format;
} kinds[] = {
    {"recording", "a recording", IN_SAFETENSORS, "vea-recording"},
    {"run", "a saved run", IN_SAFETENSORS, "vea-run"},
    {"weights", "a model's weights", IN_SAFETENSORS, "pt"},
    {"weights", "a model's weights", IN_SAFETENSORS, "tf"},
    {"weights", "a model's weights", IN_SAFETENSORS, "flax"},
    {"weights", "a model's weights", IN_SAFETENSORS, "mlx"},
    {"sweep", "a sweep's results", IN_JSON, "vea-sweep"},
    {"report", "a report's figures", IN_JSON, "vea-report"},
    {"plan", "a plan", IN_JSON, "vea-plan"},
    {"speed", "a benchmark's figures", IN_JSON, "vea-speed"},
    {"safetensors", "plain tensors", ELSEWHERE, NULL},
    {"npy", "a NumPy array", ELSEWHERE, NULL},
    {"npz", "a NumPy archive", ELSEWHERE, NULL},
    {"raw", "a raw dump", ELSEWHERE, NULL},
    {"page", "a report's page", ELSEWHERE, NULL},
    {"trace", "a Chrome trace", ELSEWHERE, NULL},
    {"csv", "a CSV table", ELSEWHERE, NULL},
    {"png", "a PNG picture", ELSEWHERE, NULL},
    {"svg", "an SVG picture", ELSEWHERE, NULL},
};

const char *vea_kind_phrase(const char *kind) {
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if (strcmp(kinds[i].name, kind) == 0)
            return kinds[i].phrase;
    return "something else";
}

static const char *kind_of_format(format_place place, const char *format, const char *otherwise) {
    for (size_t i = 0; format && i < sizeof kinds / sizeof *kinds; i++)
        if (kinds[i].place == place && strcmp(kinds[i].format, format) == 0)
            return kinds[i].name;
    return otherwise;
}

const char *vea_safetensors_kind(const char *format) {
    return kind_of_format(IN_SAFETENSORS, format, "safetensors");
}

/* Reads to the end of a JSON string, and keeps its start. */
static void read_string(FILE *file, char word[WORD_BYTES]) {
    size_t length = 0;
    for (int letter; (letter = getc(file)) != EOF && letter != '"';) {
        if (letter == '\\' && getc(file) == EOF)
            break;
        if (length < WORD_BYTES - 1)
            word[length++] = (char)letter;
    }
    word[length] = '\0';
}

/* Whether the JSON object at `offset` has this key at that depth. `value` gets it if it is a string. */
static bool find_key(FILE *file, long offset, int wanted_depth, const char *key, char value[WORD_BYTES]) {
    char word[WORD_BYTES] = "";
    bool found = false;
    int depth = 0;
    if (fseek(file, offset, SEEK_SET) != 0)
        return false;
    for (int letter; !feof(file) && !ferror(file) && (letter = getc(file)) != EOF;) {
        if (letter == '"')
            read_string(file, found ? value : word);
        if (found && letter > ' ')
            break;
        found |= letter == ':' && depth == wanted_depth && strcmp(word, key) == 0;
        depth += letter == '{';
        if (letter == '}' && --depth == 0)
            break;
    }
    return found;
}

static bool starts_with(const char *text, const char *start) {
    return strncasecmp(text, start, strlen(start)) == 0;
}

bool vea_has_extension(const char *path, const char *extension) {
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot + 1, extension) == 0;
}

/* torch.save writes zip files too, whose first member is no array. */
static bool is_archive_of_arrays(const char *start) {
    const size_t length =
        (unsigned char)start[ZIP_NAME_LENGTH_AT] + 256 * (size_t)(unsigned char)start[ZIP_NAME_LENGTH_AT + 1];
    return length >= 4 && ZIP_NAME_AT + length <= START_BYTES &&
           starts_with(start + ZIP_NAME_AT + length - 4, ".npy");
}

/* Two or more lines, each with as many commas as the first. Prose and code put a space after theirs. */
static bool is_table(const char *text) {
    int lines = 0, commas = 0, header_commas = 0;
    bool is_quoted = false;
    for (; *text; text++) {
        is_quoted ^= *text == '"';
        if (!is_quoted && *text == ',') {
            if (lines == 0 && text[1] == ' ')
                return false;
            commas++;
        } else if (!is_quoted && *text == '\n') {
            if (commas == 0 || (lines > 0 && commas != header_commas))
                return false;
            header_commas = commas;
            commas = 0;
            lines++;
        }
    }
    return lines >= 2;
}

static const char *kind_of_text(FILE *file, const char *path, const char *text) {
    char format[WORD_BYTES] = "";
    text += starts_with(text, "\xef\xbb\xbf") ? 3 : 0;
    text += strspn(text, " \t\r\n");
    if (text[0] == '{' && find_key(file, 0, 1, "format", format))
        return kind_of_format(IN_JSON, format, "other");
    if (text[0] == '{')
        return find_key(file, 0, 1, "traceEvents", format) ? "trace" : "other";
    if (starts_with(text, "<!DOCTYPE html"))
        return strstr(text, "default-src 'none'; style-src 'unsafe-inline'; img-src data:") ? "page"
                                                                                            : "other";
    if (text[0] == '<' && strstr(text, "<svg"))
        return "svg";
    return vea_has_extension(path, "csv") || is_table(text) ? "csv" : "other";
}

static const char *kind_of_contents(FILE *file, const char *path) {
    char start[START_BYTES + 1] = "", format[WORD_BYTES] = "";
    const size_t length = fread(start, 1, START_BYTES, file);
    if (memcmp(start + 4, "\0\0\0\0{\"", 6) == 0 || memcmp(start + 1, "\0\0\0\0\0\0\0{", 8) == 0)
        return vea_safetensors_kind(find_key(file, 8, 2, "format", format) ? format : NULL);
    if (starts_with(start, "\x93NUMPY"))
        return "npy";
    if (starts_with(start, "PK\3\4") || starts_with(start, "PK\5\6"))
        return start[2] == 5 || is_archive_of_arrays(start) ? "npz" : "other";
    if (starts_with(start, "\x80\x02\x8a\x0a") || starts_with(start, "GGUF")) /* an old torch.save; ggml */
        return "weights";
    if (starts_with(start, "\x89PNG"))
        return "png";
    if (vea_has_extension(path, "bin") || vea_has_extension(path, "raw")) /* a dump may hold any bytes */
        return "raw";
    return strlen(start) == length ? kind_of_text(file, path, start) : "other";
}

const char *vea_file_kind(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size == 0)
        return NULL;
    char *real_path = realpath(path, NULL); /* a link's own name says nothing of its file */
    FILE *file = real_path ? fopen(real_path, "rbe") : NULL;
    const char *kind = file ? kind_of_contents(file, real_path) : "other";
    if (file)
        fclose(file);
    free(real_path);
    return kind;
}
