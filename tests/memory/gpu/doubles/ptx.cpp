#include "ptx.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <sstream>

namespace gpu_double {

struct Ptx::Thread {
  [[nodiscard]] std::uint64_t value(const std::string& operand) const {
    if (const std::size_t plus = operand.find('+'); plus != std::string::npos)
      return value(operand.substr(0, plus)) + value(operand.substr(plus + 1));
    if (operand[0] == '-' || std::isdigit(operand[0]) != 0) return std::stoll(operand);
    const auto found = registers.find(operand);
    if (found == registers.end()) broken_rule("a kernel read a register that it had not set");
    return found->second;
  }

  /// A load or a store, of one register or a vector.
  void access(const Instruction& instruction) {
    const std::string& name = instruction.name;
    const bool loads = name.starts_with("ld.");
    const std::size_t width = std::stoul(name.substr(name.rfind(".u") + 2)) / 8;
    const std::size_t count = instruction.operands.size() - 1;
    const Address address = value(loads ? instruction.operands.back() : instruction.operands.front());
    if (address % (count * width) != 0) broken_rule("a kernel's access is not aligned");
    const bool in_shared = name.find(".shared") != std::string::npos;
    if (in_shared ? address + width > shared->size() : !board().reaches(-1, address, count * width))
      broken_rule("a kernel's access is out of bounds");
    for (std::size_t i = 0; i < count; ++i) {
      const Address at = (in_shared ? reinterpret_cast<Address>(shared->data()) : 0) + address + i * width;
      std::uint64_t word = loads ? 0 : value(instruction.operands[i + 1]);
      const auto ours = reinterpret_cast<Address>(&word);
      board().move(loads ? ours : at, loads ? at : ours, width);
      if (loads) registers[instruction.operands[i]] = word;
    }
  }

  [[nodiscard]] std::uint64_t result(const Instruction& instruction) const {
    const std::string& name = instruction.name;
    const auto source = [&](std::size_t index) { return value(instruction.operands.at(index)); };
    if (name.starts_with("mov.") || name == "cvt.u64.u32" || name == "cvta.to.global.u64" ||
        name == "ld.param.u64")
      return source(1);
    if (name == "add.u64") return source(1) + source(2);
    if (name == "mul.lo.u64") return source(1) * source(2);
    if (name == "mad.lo.u64") return source(1) * source(2) + source(3);
    if (name == "and.b64") return source(1) & source(2);
    if (name == "or.b64") return source(1) | source(2);
    if (name == "setp.ge.u64") return source(1) >= source(2) ? 1 : 0;
    if (name == "setp.ne.u64") return source(1) != source(2) ? 1 : 0;
    broken_rule("the double does not know an instruction of the kernel");
  }

  std::map<std::string, std::uint64_t> registers;
  std::array<std::byte, 24>* shared = nullptr;
  std::size_t next = 0;
};

Ptx::Ptx(const char* text) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    std::ranges::replace_if(
        line, [](char letter) { return std::strchr(",;[]{}()", letter) != nullptr; }, ' ');
    std::istringstream words(line);
    Instruction instruction;
    if (!(words >> instruction.name)) continue;
    if (instruction.name[0] == '@') {
      instruction.guard = instruction.name.substr(1);
      words >> instruction.name;
    }
    for (std::string word; words >> word;) instruction.operands.push_back(word);
    if (instruction.name == ".visible") name_ = instruction.operands.at(1);
    if (instruction.name == ".reqntid") threads_ = std::stoul(instruction.operands.at(0));
    if (instruction.name.back() == ':') {
      labels_[instruction.name.substr(0, instruction.name.size() - 1)] = code_.size();
    } else if (instruction.name[0] != '.') {
      code_.push_back(instruction);
    }
  }
}

// The last thread goes first, so that a missing barrier shows.
void Ptx::run(unsigned block, std::uint64_t parameter) const {
  std::array<std::byte, 24> shared{};
  std::vector<Thread> running;
  running.reserve(threads_);
  for (unsigned index = threads_; index-- > 0;)
    running.push_back({{{"%tid.x", index}, {"%ctaid.x", block}, {"list", parameter}, {"move", 0}}, &shared});
  for (std::size_t waiting = threads_; waiting > 0;) {
    waiting = 0;
    for (Thread& thread : running) waiting += resume(thread) ? 1 : 0;
    if (waiting != 0 && waiting != threads_) broken_rule("only some of a kernel's threads reached a barrier");
  }
}

bool Ptx::resume(Thread& thread) const {
  for (;;) {
    const Instruction& instruction = code_.at(thread.next++);
    const std::string& name = instruction.name;
    if (!instruction.guard.empty() && thread.value(instruction.guard) == 0) continue;
    if (name == "ret" || name == "bar.sync") return name != "ret";
    if (name == "bra") {
      thread.next = labels_.at(instruction.operands.at(0));
    } else if (name.starts_with("st.") || (name.starts_with("ld.") && name != "ld.param.u64")) {
      thread.access(instruction);
    } else {
      thread.registers[instruction.operands.at(0)] = thread.result(instruction);
    }
  }
}

}  // namespace gpu_double
