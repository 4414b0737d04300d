// A peer sends any frames while the program goes about its business. The engine may drop the peer, but must
// stay inside its buffers and complete each request exactly once.
#include <deque>

#include "engine/engine.hpp"
#include "input.hpp"

namespace sennit::fuzz {
namespace {

namespace option = engine::option;

class Stage final : engine::Environment, engine::Listener, transport::Channel {
 public:
  explicit Stage(Input input) : input_(input) {
    traits_ = {.eager_limit = input_.number() % 2 == 0 ? 64 : 16 * KiB};
    for (std::uint64_t key = 0; key < regions_.size(); ++key) {
      memory_[key].resize(key == 0 ? 200 : 20000);
      regions_[key] = {key, memory_[key].data(), memory_[key].size(), 8 * key,
                       static_cast<std::uint8_t>(3 - key)};
      table_.add(regions_[key]);
    }
    engine_.connect(peer_, *this);
  }

  void run() {
    while (!input_.empty()) step();
    engine_.end(peer_, {Errc::peer_lost, "the input has ended"});
    engine_.end_receives(peer_);
    for (Posted& posted : posted_) {
      if (posted.open) engine_.operations().cancel(posted.id);
      require(!posted.open, "a request never completed");
    }
    engine_.stop();
    require(peer_.unused() && engine_.unsent().total() == 0 && exposures_ == 0,
            "something is left in the engine");
  }

 private:
  /// Its memory is freed when it completes, so that any later access is reported.
  struct Posted {
    Blob memory;
    engine::OperationId id{};
    bool multiple = false;
    bool open = true;
  };

  void step() {
    const std::uint8_t action = input_.number() % 16;
    const bool connected = peer_.channel() != nullptr;
    if (action < 5) {
      if (connected) invent_frame();
    } else if (action < 7) {
      if (connected) send_payload(action == 5);
    } else if (action < 11) {
      post();
    } else if (action == 11) {
      if (connected) receiver_->on_pulled(transport::PullId{choose_id()}, input_.number() % 2 == 0);
    } else if (action == 12) {
      if (posted_.empty()) return;
      const engine::OperationId id = posted_[input_.number() % posted_.size()].id;
      const std::uint8_t how = input_.number();
      const engine::Operation* operation = engine_.operations().find(id);
      if (how >= 128 && operation != nullptr && operation->role == engine::Role::receive) {
        engine_.receiver().give_back(id);
        return engine_.receiver().restore_aside();
      }
      how % 2 == 0 ? engine_.operations().abort(id) : static_cast<void>(engine_.operations().cancel(id));
    } else if (action == 13) {
      const std::size_t key = input_.number() % regions_.size();
      table_.remove(regions_[key]);
      engine_.server().forget(regions_[key]);
      memory_[key] = Blob();
    } else {
      room_ = action == 14 ? input_.number() % 4 : SIZE_MAX;
      engine_.progress();
    }
  }

  /// An id as the engine makes them, which blind mutation would rarely hit.
  std::uint64_t choose_id() {
    const std::uint8_t choice = input_.number();
    return std::uint64_t{1U + choice / 8 % 4 * 2} << 32 | choice % 8;
  }

  std::uint64_t choose_word() {
    switch (const std::uint8_t choice = input_.number(); choice % 8) {
      case 0:
      case 1:
      case 2:
        return choice / 8;
      case 3:
        return input_.number<std::uint16_t>();
      case 4:
        return choose_id();
      case 5:
        return UINT64_MAX - choice / 8;
      case 6:
        return 1 | std::uint64_t{input_.number<std::uint32_t>() & 0x011f1f}
                       << 32;  // One block, and an atomic.
      default:
        return input_.number<std::uint64_t>();
    }
  }

  void invent_frame() {
    const auto type = static_cast<wire::Type>(input_.number() % 18 + 2);
    const std::uint8_t flags = input_.number();
    std::vector<std::uint64_t> words(input_.number() % 12);
    for (std::uint64_t& word : words) word = choose_word();
    const std::uint8_t tail = input_.number();
    Blob body(8 * words.size() + (tail < 128 ? tail % 8 : (tail - 128) * 8));
    copy_bytes(body.data(), words.data(), 8 * words.size());
    receiver_->on_frame({static_cast<std::uint32_t>(body.size()), type, flags}, body.data());
  }

  void send_payload(bool lands) {
    const Blob bytes(1 + choose_word() % (32 * KiB));
    std::array<iovec, 2> room{};
    const memory::Segments landing = lands ? receiver_->landing(room, bytes.size()) : memory::Segments();
    const std::size_t size = memory::total_size(landing);
    if (size == 0) return receiver_->on_payload(bytes);
    memory::Cursor(landing, size).scatter(bytes.data(), size);
    receiver_->on_landed(size);
  }

  void post() {
    const std::uint8_t kind = input_.number();
    const std::uint8_t bits = input_.number();
    Posted& posted = posted_.emplace_back(Posted{Blob(choose_word() % (32 * KiB))});
    const iovec segment{posted.memory.data(), posted.memory.size()};
    engine::Request request{.peer = &peer_,
                            .segments = {&segment, 1},
                            .size = segment.iov_len,
                            .context = &posted,
                            .id = &posted.id};
    const std::array blocks{wire::Block{0, 0, request.size}};
    const bool receives = kind % 8 < 3;
    if (receives) {
      request.ignore = bits % 2 == 0 ? UINT64_MAX : 0;
      if ((bits & 2) != 0) request.peer = nullptr;
    } else {
      request.options =
          bits & (option::has_data | option::on_arrival | option::on_delivery | option::on_match);
      if (bits % 4 == 1) request.options |= option::after_all;
    }
    Errc answer = Errc::ok;
    switch (kind % 8) {
      case 0:
      case 1:
        posted.multiple = kind % 8 == 1;
        request.options = posted.multiple ? option::multiple : (bits & 8) != 0 ? option::any_size : 0;
        answer = engine_.receiver().receive(request);
        break;
      case 2:
        request.options = (bits & 4) != 0 ? option::discard : option::claim;
        answer = engine_.receiver().peek(request);
        break;
      case 3:
      case 4:
        answer = engine_.sender().send(request);
        break;
      case 5:
        answer = engine_.access().transfer(engine::Direction::write, request, blocks);
        break;
      case 6:
        answer = engine_.access().transfer(engine::Direction::read, request, blocks);
        break;
      default:
        answer = engine_.access().atomic(
            request, blocks, {engine::Operator::sum, engine::Datatype::uint8, {}, request.segments});
    }
    if (answer != Errc::ok) posted.open = false;
  }

  void dial(engine::Peer& /*peer*/) override {}
  void poll_soon() override {}
  std::string name_of(const engine::Peer& /*peer*/) override { return "the peer"; }
  void on_ended(engine::Peer& /*peer*/) override {}
  void on_access(const engine::Access& /*access*/) override {}
  void on_complete(const engine::Completion& completion) override {
    Posted& posted = *static_cast<Posted*>(completion.context);
    require(posted.open, "a request completed twice");
    if (posted.multiple && !completion.released) return;
    posted.open = false;
    posted.memory = Blob();
  }

  std::byte* reserve(std::size_t size) override {
    require(size <= traits_.max_body, "a frame is over the link's limit");
    if (room_ == 0) return nullptr;
    --room_;
    return frame_.data() + frame_.size() - size;
  }
  void commit(wire::Header /*header*/, bool /*more*/) override {}
  std::optional<transport::ExposureId> expose(const memory::Buffer& /*buffer*/,
                                              MutableBytes& ticket) override {
    if (input_.number() % 2 == 0) return std::nullopt;
    ticket = ticket.first(8);
    ++exposures_;
    return transport::ExposureId{};
  }
  void withdraw(transport::ExposureId /*exposure*/) override { --exposures_; }
  bool pull(transport::PullId /*pull*/, Bytes ticket, const memory::Buffer& /*into*/) override {
    return ticket.size() % 2 == 0;
  }
  std::atomic<std::uint64_t>* recalls(End /*end*/) override { return &recalls_; }
  void close() override {}

  Input input_;
  std::array<Blob, 3> memory_;
  std::array<memory::Region, 3> regions_;
  memory::RegionTable table_;
  std::deque<Posted> posted_;
  Blob frame_ = Blob(wire::guaranteed_body);
  std::size_t room_ = SIZE_MAX;  ///< How many more frames the link takes.
  std::size_t exposures_ = 0;
  std::atomic<std::uint64_t> recalls_{0};
  engine::Engine engine_{*this, *this, table_};
  engine::Peer peer_{engine_, nullptr};
};

}  // namespace

void frames(Input input) { Stage(input).run(); }

}  // namespace sennit::fuzz
