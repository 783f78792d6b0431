// hipRTC's calls, served by the host's C++ compiler.
#include <unistd.h>

#include <cstring>
#include <sstream>
#include <vector>

#include "card.h"

namespace fs = std::filesystem;
using std::string;

namespace {

constexpr int INVALID_OPTION = 5, COMPILATION_FAILED = 6;

struct Program {
  string name, log, code;
  std::vector<std::pair<string, string>> files;
};

string read(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

string shell_word(const string& word) {
  string out = "'";
  for (char c : word) out += c == '\'' ? string("'\\''") : string(1, c);
  return out + "'";
}

// Runs the compiler in `folder`, and keeps what it says.
bool run(Program& program, const fs::path& folder, const string& arguments) {
  const string command = "cd " + shell_word(folder) + " && c++ -std=c++17 " + arguments + " 2>&1";
  FILE* pipe = popen(command.c_str(), "re");
  if (!pipe) return false;
  for (int c; (c = fgetc(pipe)) != EOF;) program.log += char(c);
  return pclose(pipe) == 0;
}

// Takes each `__launch_bounds__(threads) name` apart, and adds an entry that the runtime can call.
string with_entries(string text) {
  const string marker = "__launch_bounds__";
  for (size_t at; (at = text.find(marker)) != string::npos;) {
    size_t end = at + marker.size();
    for (int depth = 0; (depth += (text[end] == '(') - (text[end] == ')')) > 0;) end++;
    const string threads = text.substr(at + marker.size(), ++end - at - marker.size());
    const size_t start = text.find_first_not_of(" \n", end);
    const string name = text.substr(start, text.find('(', start) - start);
    text.erase(at, end - at);
    text += "extern \"C\" __attribute__((visibility(\"default\"))) const stand_in::Entry entry_" + name;
    text += " = stand_in::entry<" + name + ">(" + name + ", " + threads + ");\n";
  }
  return text;
}

// `extern __shared__ u8 name[]` becomes a pointer to what the launch asked for.
string with_dynamic_shared(string text) {
  for (size_t at; (at = text.find("extern static")) != string::npos;) {
    const size_t end = text.find("[]", at), name = text.rfind(' ', end);
    text.replace(at, end + 2 - at, "unsigned char*" + text.substr(name, end - name) + " = context.dynamic_shared");
  }
  return text;
}

// The cache is keyed by the preprocessed text, so targets share the kernels that don't tell them apart.
bool compile(Program& program, const fs::path& folder, const string& target) {
  for (auto& [name, text] : program.files) std::ofstream(folder / name) << text;
  const string family = "GFX" + target.substr(3, target.size() - 5);
  const string macros = "-D__" + target + "__ -D__" + family + "__";
  const string source = "-include " + shell_word(card().built + "/language.h") + " -x c++ " + shell_word(program.name);
  if (!run(program, folder, "-E -P " + macros + " " + source + " -o flat.ii")) return false;

  const string text = with_entries(with_dynamic_shared(read(folder / "flat.ii")));
  const fs::path cached = card().built + "/kernels/" + std::to_string(std::hash<string>()(text));
  if (!fs::exists(cached)) {
    std::ofstream(folder / "flat.ii") << text;
    const char* options = "-O1 -march=native -ffp-contract=off -fno-math-errno -fno-exceptions -w -pipe -fPIC -shared "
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

}  // namespace

// No real hipRTC has this version, so their code never meets in celer's kernel cache.
API int hiprtcVersion(int* major, int* minor) {
  *major = 0;
  *minor = std::hash<string>()(fs::path(card().built).filename()) % INT32_MAX;
  return 0;
}

API int hiprtcCreateProgram(Program** program, const char* text, const char* name, int count, const char** headers,
                            const char** names) {
  *program = new Program{name, "", "", {{name, text}}};
  for (int i = 0; i < count; i++) (*program)->files.emplace_back(names[i], headers[i]);
  return 0;
}

API int hiprtcCompileProgram(Program* program, int count, const char** options) {
  const string prefix = "--offload-arch=";
  string target;
  for (int i = 0; i < count; i++) {
    if (string(options[i]).rfind(prefix + "gfx", 0) == 0) target = options[i] + prefix.size();
  }
  if (target.size() < 6 || target.find_first_not_of("0123456789abcdef", 3) != string::npos) return INVALID_OPTION;
  fs::create_directories(card().built + "/kernels");
  string folder = card().built + "/kernels/XXXXXX";
  if (!mkdtemp(folder.data())) return COMPILATION_FAILED;
  const bool compiled = compile(*program, folder, target);
  fs::remove_all(folder);
  return compiled ? 0 : COMPILATION_FAILED;
}

API int hiprtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size(), 0; }
API int hiprtcGetProgramLog(Program* program, char* log) { return program->log.copy(log, string::npos), 0; }
API int hiprtcGetCodeSize(Program* program, size_t* size) { return *size = program->code.size(), 0; }
API int hiprtcGetCode(Program* program, char* code) { return program->code.copy(code, string::npos), 0; }
API int hiprtcDestroyProgram(Program** program) { return delete *program, 0; }
