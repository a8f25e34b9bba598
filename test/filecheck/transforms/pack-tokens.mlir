// RUN: itc-opt %s --pack-tokens | filecheck %s

!ids = tensor<?x?xi8, #itc.dims<[b, t]>>
!flags = tensor<?x?xi1, #itc.dims<[b, t]>>
!keys = tensor<?x1x1x?xi1, #itc.dims<[b, 1, 1, t]>>
!column = tensor<?x?x1xi8, #itc.dims<[b, t, 1]>>
!heads = tensor<?x1x?x1xf32, #itc.dims<[b, 1, t, 1]>>
!first = tensor<?x1x1xf32, #itc.dims<[b, 1, 1]>>
!states = tensor<?x?x1xf32, #itc.dims<[b, t, 1]>>

// CHECK-LABEL: @first_token(
// CHECK: itc.bind_size u0 = {{.*}} at_most [b * t]
// CHECK: itc.packed_attention
// CHECK: itc.tanh {{.*}} #itc.dims<[1, u0, 1]>
// CHECK: itc.gather
// CHECK: itc.where
// CHECK-NEXT: itc.slice
func.func @first_token(%ids: !ids, %real: !flags) -> !first {
  %0 = itc.reshape %ids : (!ids) -> !column
  %1 = itc.cast %0 : (!column) -> !states
  %x = itc.reshape %1 : (!states) -> !heads
  %mask = itc.reshape %real : (!flags) -> !keys
  %2 = itc.attention %x, %x, %x, %mask scale 1.0e-04 : (!heads, !heads, !heads, !keys) -> !heads
  %3 = itc.reshape %2 : (!heads) -> !states
  %y = itc.tanh %3 : !states
  %4 = itc.slice %y start [0, 0, 0] : (!states) -> !first
  func.return %4 : !first
}

// The factor moves up, and the tokens that it reads are kept even if attention hides them.
// CHECK-LABEL: @weighted(
// CHECK: itc.relu
// CHECK: itc.bind_size
// CHECK: itc.packed_attention
func.func @weighted(%ids: !ids, %real: !flags) -> !states {
  %0 = itc.reshape %ids : (!ids) -> !column
  %1 = itc.cast %0 : (!column) -> !states
  %x = itc.reshape %1 : (!states) -> !heads
  %mask = itc.reshape %real : (!flags) -> !keys
  %2 = itc.attention %x, %x, %x, %mask scale 1.0e-04 : (!heads, !heads, !heads, !keys) -> !heads
  %3 = itc.reshape %2 : (!heads) -> !states
  %y = itc.tanh %3 : !states
  %4 = itc.relu %1 : !states
  %5 = itc.mul %y, %4 : (!states, !states) -> !states
  func.return %5 : !states
}

// CHECK-LABEL: @every_token(
// CHECK-NOT: itc.bind_size
func.func @every_token(%ids: !ids, %real: !flags) -> !states {
  %0 = itc.reshape %ids : (!ids) -> !column
  %1 = itc.cast %0 : (!column) -> !states
  %x = itc.reshape %1 : (!states) -> !heads
  %mask = itc.reshape %real : (!flags) -> !keys
  %2 = itc.attention %x, %x, %x, %mask scale 1.0e-04 : (!heads, !heads, !heads, !keys) -> !heads
  %3 = itc.reshape %2 : (!heads) -> !states
  %y = itc.tanh %3 : !states
  func.return %y : !states
}

// CHECK-LABEL: @mean_over_padding(
// CHECK-NOT: itc.bind_size
func.func @mean_over_padding(%ids: !ids, %real: !flags) -> !first {
  %0 = itc.reshape %ids : (!ids) -> !column
  %1 = itc.cast %0 : (!column) -> !states
  %x = itc.reshape %1 : (!states) -> !heads
  %mask = itc.reshape %real : (!flags) -> !keys
  %2 = itc.attention %x, %x, %x, %mask scale 1.0e-04 : (!heads, !heads, !heads, !keys) -> !heads
  %3 = itc.reshape %2 : (!heads) -> !states
  %y = itc.tanh %3 : !states
  %4 = itc.reduce "mean" %y axes [1] : (!states) -> !first
  func.return %4 : !first
}
