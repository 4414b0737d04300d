// The component that serves Open MPI's windows, but for those that its own `sm` can keep in shared memory.
#include <atomic>

#include "openmpi/window.hpp"

namespace sennit::openmpi {
namespace {

using Type = ompi_datatype_t*;

template <sennit_direction direction, typename Address>
int request_move(Address local, int count, Type type, int rank, std::ptrdiff_t at, int target_count,
                 Type target_type, ompi_win_t* win, ompi_request_t** request) {
  transfer(Window::of(win), direction, Data(local, count, type), {rank, at, target_count, target_type},
           request);
  return OMPI_SUCCESS;
}

template <sennit_direction direction, typename Address>
int plain_move(Address local, int count, Type type, int rank, std::ptrdiff_t at, int target_count,
               Type target_type, ompi_win_t* win) {
  return request_move<direction>(local, count, type, rank, at, target_count, target_type, win, nullptr);
}

int rget_accumulate(const void* operands, int count, Type type, void* results, int result_count,
                    Type result_type, int rank, std::ptrdiff_t at, int target_count, Type target_type,
                    ompi_op_t* operation, ompi_win_t* win, ompi_request_t** request) {
  accumulate(Window::of(win),
             {operation, Data(operands, count, type), Data(results, result_count, result_type)},
             {rank, at, target_count, target_type}, request);
  return OMPI_SUCCESS;
}

int get_accumulate(const void* operands, int count, Type type, void* results, int result_count,
                   Type result_type, int rank, std::ptrdiff_t at, int target_count, Type target_type,
                   ompi_op_t* operation, ompi_win_t* win) {
  return rget_accumulate(operands, count, type, results, result_count, result_type, rank, at, target_count,
                         target_type, operation, win, nullptr);
}

int raccumulate(const void* operands, int count, Type type, int rank, std::ptrdiff_t at, int target_count,
                Type target_type, ompi_op_t* operation, ompi_win_t* win, ompi_request_t** request) {
  return rget_accumulate(operands, count, type, nullptr, 0, MPI_BYTE, rank, at, target_count, target_type,
                         operation, win, request);
}

int plain_accumulate(const void* operands, int count, Type type, int rank, std::ptrdiff_t at,
                     int target_count, Type target_type, ompi_op_t* operation, ompi_win_t* win) {
  return raccumulate(operands, count, type, rank, at, target_count, target_type, operation, win, nullptr);
}

int fetch_and_op(const void* operand, void* result, Type type, int rank, std::ptrdiff_t at,
                 ompi_op_t* operation, ompi_win_t* win) {
  return get_accumulate(operand, 1, type, result, 1, type, rank, at, 1, type, operation, win);
}

int compare_and_swap(const void* operand, const void* expected, void* result, Type type, int rank,
                     std::ptrdiff_t at, ompi_win_t* win) {
  accumulate(Window::of(win), {nullptr, {operand, 1, type}, {result, 1, type}, expected}, {rank, at, 1, type},
             nullptr);
  return OMPI_SUCCESS;
}

/// A method, for a function of the table that takes the window last.
template <auto method, typename... Arguments>
struct Method {
  static int call(Arguments... arguments, ompi_win_t* win) {
    (Window::of(win).*method)(arguments...);
    return OMPI_SUCCESS;
  }
};
template <auto method, typename... Arguments>
constexpr auto on_window = entry<Method<method, Arguments...>::call>;

int attach_memory(ompi_win_t* win, void* base, std::size_t size) {
  Window::of(win).attach(base, size);
  return OMPI_SUCCESS;
}

int detach_memory(ompi_win_t* win, const void* base) {
  Window::of(win).detach(base);
  return OMPI_SUCCESS;
}

int test_window(ompi_win_t* win, int* ended) {
  opal_progress();
  *ended = Window::of(win).test() ? 1 : 0;
  return OMPI_SUCCESS;
}

int wait_window(ompi_win_t* win) {
  while (!Window::of(win).test()) keep_waiting();
  return OMPI_SUCCESS;
}

int sync_window(ompi_win_t* /*win*/) {
  opal_progress();
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return OMPI_SUCCESS;
}

int free_window(ompi_win_t* win) {
  Window& window = Window::of(win);
  window.flush_all();
  window.barrier();
  delete &window;
  win->w_osc_module = nullptr;
  return OMPI_SUCCESS;
}

const ompi_osc_base_module_t window_functions{.osc_win_attach = entry<attach_memory>,
                                              .osc_win_detach = entry<detach_memory>,
                                              .osc_free = entry<free_window>,
                                              .osc_put = entry<plain_move<SENNIT_WRITE, const void*>>,
                                              .osc_get = entry<plain_move<SENNIT_READ, void*>>,
                                              .osc_accumulate = entry<plain_accumulate>,
                                              .osc_compare_and_swap = entry<compare_and_swap>,
                                              .osc_fetch_and_op = entry<fetch_and_op>,
                                              .osc_get_accumulate = entry<get_accumulate>,
                                              .osc_rput = entry<request_move<SENNIT_WRITE, const void*>>,
                                              .osc_rget = entry<request_move<SENNIT_READ, void*>>,
                                              .osc_raccumulate = entry<raccumulate>,
                                              .osc_rget_accumulate = entry<rget_accumulate>,
                                              .osc_fence = on_window<&Window::fence, int>,
                                              .osc_start = on_window<&Window::start, ompi_group_t*, int>,
                                              .osc_complete = on_window<&Window::complete>,
                                              .osc_post = on_window<&Window::post, ompi_group_t*, int>,
                                              .osc_wait = entry<wait_window>,
                                              .osc_test = entry<test_window>,
                                              .osc_lock = on_window<&Window::lock, int, int, int>,
                                              .osc_unlock = on_window<&Window::unlock, int>,
                                              .osc_lock_all = on_window<&Window::lock_all, int>,
                                              .osc_unlock_all = on_window<&Window::unlock_all>,
                                              .osc_sync = sync_window,
                                              .osc_flush = on_window<&Window::flush, int>,
                                              .osc_flush_all = on_window<&Window::flush_all>,
                                              .osc_flush_local = on_window<&Window::flush, int>,
                                              .osc_flush_local_all = on_window<&Window::flush_all>};

int query_window(ompi_win_t* /*win*/, void** /*base*/, std::size_t /*size*/, int /*unit*/,
                 ompi_communicator_t* /*comm*/, opal_info_t* /*info*/, int flavor) {
  constexpr int below_sm = 90;
  return network == nullptr || flavor == MPI_WIN_FLAVOR_SHARED ? -1 : below_sm;
}

int make_window(ompi_win_t* win, void** base, std::size_t size, int unit, ompi_communicator_t* comm,
                opal_info_t* /*info*/, int flavor, int* model) {
  win->w_osc_module = new Window(*win, base, size, unit, comm, flavor);
  *win->w_osc_module = window_functions;
  *model = MPI_WIN_UNIFIED;
  // So that MPI_Win_get_info shows it. Locks cost nothing until they are used.
  opal_infosubscribe_subscribe(
      &win->super, const_cast<char*>("no_locks"), const_cast<char*>("false"),
      [](opal_infosubscriber_t* /*win*/, auto* /*key*/, auto* value) { return value; });
  return OMPI_SUCCESS;
}

}  // namespace
}  // namespace sennit::openmpi

extern "C" {
[[gnu::visibility("default")]] ompi_osc_base_component_t mca_osc_sennit_component{
    .osc_version = SENNIT_COMPONENT("osc", 3, 0),
    .osc_init = [](bool /*progress_threads*/, bool /*mpi_threads*/) -> int { return OMPI_SUCCESS; },
    .osc_query = sennit::openmpi::query_window,
    .osc_select = sennit::openmpi::entry<sennit::openmpi::make_window>,
    .osc_finalize = []() -> int { return OMPI_SUCCESS; }};
}
