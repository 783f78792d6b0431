// hipRTC's calls, served by the host's C++ compiler.
#include <unistd.h>

#include <cstring>
#include <sstream>
#include <vector>

#include "card.h"

namespace fs = std::filesystem;
using std::string;

namespace {

// The values of hiprtcResult that occur.
constexpr int COMPILER_SUCCESS = 0;
constexpr int INVALID_OPTION = 5;
constexpr int COMPILATION_FAILED = 6;

struct SourceFile {
    string name;
    string text;
};

struct Program {
    string name;
    std::vector<SourceFile> files;
    string log;
    string code;
};

string read(const fs::path& path) {
    std::ostringstream text;
    text << std::ifstream(path, std::ios::binary).rdbuf();
    return text.str();
}

string shell_word(const string& word) {
    string quoted = "'";
    for (char c : word) {
        if (c == '\'') {
            quoted += "'\\''";
        } else {
            quoted += c;
        }
    }
    return quoted + "'";
}

// Runs the compiler in `folder`, and keeps what it says.
bool run(Program& program, const fs::path& folder, const string& arguments) {
    const string command = "cd " + shell_word(folder) + " && c++ -std=c++17 " + arguments + " 2>&1";
    FILE* pipe = popen(command.c_str(), "re");
    if (!pipe) return false;
    for (int c = fgetc(pipe); c != EOF; c = fgetc(pipe))
        program.log += char(c);
    return pclose(pipe) == 0;
}

// The position just past the parenthesis that closes the one at `open`.
size_t past_parentheses(const string& text, size_t open) {
    size_t at = open;
    int depth = 0;
    do {
        if (text[at] == '(') depth++;
        if (text[at] == ')') depth--;
        at++;
    } while (depth > 0);
    return at;
}

// Takes each `__launch_bounds__(threads) name` apart, and adds an entry that the runtime can call.
string with_entries(string text) {
    const string marker = "__launch_bounds__";
    for (size_t at = text.find(marker); at != string::npos; at = text.find(marker)) {
        const size_t open = at + marker.size();
        const size_t end = past_parentheses(text, open);
        const string threads = text.substr(open, end - open);
        const size_t name_start = text.find_first_not_of(" \n", end);
        const string name = text.substr(name_start, text.find('(', name_start) - name_start);
        text.erase(at, end - at);
        text += "extern \"C\" __attribute__((visibility(\"default\"))) const stand_in::Entry entry_" + name;
        text += " = stand_in::entry<" + name + ">(" + name + ", " + threads + ");\n";
    }
    return text;
}

// `extern __shared__ u8 name[]` becomes a pointer to what the launch asked for.
string with_dynamic_shared(string text) {
    // language.h has made `__shared__` into `static`.
    const string marker = "extern static";
    const string brackets = "[]";
    for (size_t at = text.find(marker); at != string::npos; at = text.find(marker)) {
        const size_t name_end = text.find(brackets, at);
        const size_t name_start = text.rfind(' ', name_end) + 1;
        const string name = text.substr(name_start, name_end - name_start);
        text.replace(at, name_end + brackets.size() - at,
                     "unsigned char* " + name + " = context.dynamic_shared");
    }
    return text;
}

// The processor that the options name, such as gfx1151. It is empty if they name none that is well formed.
string target_of(int count, const char** options) {
    const string flag = "--offload-arch=";
    const string prefix = "gfx";
    string target;
    for (int i = 0; i < count; i++) {
        if (string(options[i]).rfind(flag + prefix, 0) == 0) target = options[i] + flag.size();
    }
    const bool has_version = target.size() >= prefix.size() + 3;
    const bool is_hexadecimal = target.find_first_not_of("0123456789abcdef", prefix.size()) == string::npos;
    return has_version && is_hexadecimal ? target : "";
}

// The cache is keyed by the preprocessed text, so targets share the kernels that don't tell them apart.
bool compile(Program& program, const fs::path& folder, const string& target) {
    for (auto& [name, text] : program.files)
        std::ofstream(folder / name) << text;
    // A name such as gfx1151 ends with one digit each for its minor version and its stepping.
    const string family = "GFX" + target.substr(3, target.size() - 5);
    const string macros = "-D__" + target + "__ -D__" + family + "__";
    const string source =
        "-include " + shell_word(card().built + "/language.h") + " -x c++ " + shell_word(program.name);
    if (!run(program, folder, "-E -P " + macros + " " + source + " -o flat.ii")) return false;

    const string text = with_entries(with_dynamic_shared(read(folder / "flat.ii")));
    const fs::path cached = card().built + "/kernels/" + std::to_string(std::hash<string>()(text));
    if (!fs::exists(cached)) {
        std::ofstream(folder / "flat.ii") << text;
        const char* options =
            "-O1 -march=native -ffp-contract=off -fno-math-errno -fno-exceptions -w -pipe -fPIC -shared "
            "-fvisibility=hidden -nostdlib -s flat.ii -lm -o kernel.so";
        if (!run(program, folder, options)) return false;
        fs::rename(folder / "kernel.so", cached);
    }
    const string library = read(cached);
    CodeHeader header = {{}, library.size()};
    target.copy(header.target, sizeof header.target - 1);
    program.code = string((char*)&header, sizeof header) + library;
    return true;
}

} // namespace

// No real hipRTC has this version, so their code never meets in celer's kernel cache.
API int hiprtcVersion(int* major, int* minor) {
    *major = 0;
    *minor = std::hash<string>()(fs::path(card().built).filename()) % INT32_MAX;
    return COMPILER_SUCCESS;
}

API int hiprtcCreateProgram(Program** program, const char* text, const char* name, int count,
                            const char** headers, const char** names) {
    *program = new Program{name, {{name, text}}};
    for (int i = 0; i < count; i++)
        (*program)->files.push_back({names[i], headers[i]});
    return COMPILER_SUCCESS;
}

API int hiprtcCompileProgram(Program* program, int count, const char** options) {
    const string target = target_of(count, options);
    if (target.empty()) return INVALID_OPTION;
    fs::create_directories(card().built + "/kernels");
    string folder = card().built + "/kernels/XXXXXX";
    if (!mkdtemp(folder.data())) return COMPILATION_FAILED;
    const bool compiled = compile(*program, folder, target);
    fs::remove_all(folder);
    return compiled ? COMPILER_SUCCESS : COMPILATION_FAILED;
}

API int hiprtcGetProgramLogSize(Program* program, size_t* size) {
    *size = program->log.size();
    return COMPILER_SUCCESS;
}

API int hiprtcGetProgramLog(Program* program, char* log) {
    program->log.copy(log, string::npos);
    return COMPILER_SUCCESS;
}

API int hiprtcGetCodeSize(Program* program, size_t* size) {
    *size = program->code.size();
    return COMPILER_SUCCESS;
}

API int hiprtcGetCode(Program* program, char* code) {
    program->code.copy(code, string::npos);
    return COMPILER_SUCCESS;
}

API int hiprtcDestroyProgram(Program** program) {
    delete *program;
    return COMPILER_SUCCESS;
}
