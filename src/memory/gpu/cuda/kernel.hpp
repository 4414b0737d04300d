// The kernel that copies a list. It is PTX, which the driver compiles, so building Sennit needs no nvcc.
#pragma once

namespace sennit::memory::cuda {

constexpr const char* kernel_name = "sennit_copy";
constexpr unsigned kernel_threads = 256;

/// Block i of the grid does Move i of the list. The list is in host memory, so three threads fetch the entry
/// for all. The bulk goes in the widest words that both addresses allow, and the rest in bytes.
constexpr const char* kernel_text = R"ptx(
.version 6.0
.target sm_50
.address_size 64

.visible .entry sennit_copy(.param .u64 list)
.reqntid 256, 1, 1
{
  .shared .align 8 .b8 move[24];
  .reg .pred %p;
  .reg .b32 %index, %word;
  .reg .b64 %thread, %to, %from, %size, %low, %at, %end, %t, %a, %b, %v<8>;

  mov.u32 %index, %tid.x;
  cvt.u64.u32 %thread, %index;
  setp.ge.u64 %p, %thread, 3;
  @%p bra fetched;
  ld.param.u64 %a, [list];
  cvta.to.global.u64 %a, %a;
  mov.u32 %index, %ctaid.x;
  cvt.u64.u32 %t, %index;
  mad.lo.u64 %a, %t, 24, %a;
  mad.lo.u64 %a, %thread, 8, %a;
  ld.volatile.global.u64 %t, [%a];
  mov.u64 %b, move;
  mad.lo.u64 %b, %thread, 8, %b;
  st.shared.u64 [%b], %t;
fetched:
  bar.sync 0;
  ld.shared.u64 %to, [move];
  ld.shared.u64 %from, [move+8];
  ld.shared.u64 %size, [move+16];
  cvta.to.global.u64 %to, %to;
  cvta.to.global.u64 %from, %from;
  or.b64 %low, %to, %from;
  mov.u64 %end, 0;
  and.b64 %t, %low, 3;
  setp.ne.u64 %p, %t, 0;
  @%p bra rest;
  and.b64 %t, %low, 15;
  setp.ne.u64 %p, %t, 0;
  @%p bra narrow;

  and.b64 %end, %size, -16;
  mul.lo.u64 %at, %thread, 16;
four_wide:
  add.u64 %t, %at, 12288;
  setp.ge.u64 %p, %t, %end;
  @%p bra one_wide;
  add.u64 %a, %from, %at;
  add.u64 %b, %to, %at;
  ld.global.v2.u64 {%v0, %v1}, [%a];
  ld.global.v2.u64 {%v2, %v3}, [%a+4096];
  ld.global.v2.u64 {%v4, %v5}, [%a+8192];
  ld.global.v2.u64 {%v6, %v7}, [%a+12288];
  st.global.v2.u64 [%b], {%v0, %v1};
  st.global.v2.u64 [%b+4096], {%v2, %v3};
  st.global.v2.u64 [%b+8192], {%v4, %v5};
  st.global.v2.u64 [%b+12288], {%v6, %v7};
  add.u64 %at, %at, 16384;
  bra four_wide;
one_wide:
  setp.ge.u64 %p, %at, %end;
  @%p bra rest;
  add.u64 %a, %from, %at;
  add.u64 %b, %to, %at;
  ld.global.v2.u64 {%v0, %v1}, [%a];
  st.global.v2.u64 [%b], {%v0, %v1};
  add.u64 %at, %at, 4096;
  bra one_wide;

narrow:
  and.b64 %end, %size, -4;
  mul.lo.u64 %at, %thread, 4;
one_narrow:
  setp.ge.u64 %p, %at, %end;
  @%p bra rest;
  add.u64 %a, %from, %at;
  add.u64 %b, %to, %at;
  ld.global.u32 %word, [%a];
  st.global.u32 [%b], %word;
  add.u64 %at, %at, 1024;
  bra one_narrow;

rest:
  add.u64 %at, %end, %thread;
one_byte:
  setp.ge.u64 %p, %at, %size;
  @%p bra done;
  add.u64 %a, %from, %at;
  add.u64 %b, %to, %at;
  ld.global.u8 %word, [%a];
  st.global.u8 [%b], %word;
  add.u64 %at, %at, 256;
  bra one_byte;
done:
  ret;
}
)ptx";

}  // namespace sennit::memory::cuda
