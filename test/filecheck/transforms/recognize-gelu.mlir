// RUN: itc-opt %s --recognize-patterns | filecheck %s

// CHECK-LABEL: @exact(
// CHECK-NEXT: itc.gelu %x :
// CHECK-NEXT: func.return
func.func @exact(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = itc.constant dense<1.4142135> : tensor<f32>
  %1 = itc.div %x, %0 : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  %2 = itc.erf %1 : tensor<8xf32>
  %3 = itc.constant dense<1.0> : tensor<f32>
  %4 = itc.add %2, %3 : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  %5 = itc.constant dense<0.5> : tensor<f32>
  %6 = itc.mul %4, %5 : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  %7 = itc.mul %x, %6 : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  func.return %7 : tensor<8xf32>
}

// CHECK-LABEL: @tanh(
// CHECK-NEXT: itc.gelu %x tanh
// CHECK-NEXT: func.return
func.func @tanh(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = itc.constant dense<0.5> : tensor<f32>
  %1 = itc.mul %0, %x : (tensor<f32>, tensor<8xf32>) -> tensor<8xf32>
  %2 = itc.constant dense<1.0> : tensor<f32>
  %3 = itc.constant dense<0.7978846> : tensor<f32>
  %4 = itc.constant dense<0.044715> : tensor<f32>
  %5 = itc.constant dense<3.0> : tensor<f32>
  %6 = itc.pow %x, %5 : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  %7 = itc.mul %4, %6 : (tensor<f32>, tensor<8xf32>) -> tensor<8xf32>
  %8 = itc.add %x, %7 : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  %9 = itc.mul %3, %8 : (tensor<f32>, tensor<8xf32>) -> tensor<8xf32>
  %10 = itc.tanh %9 : tensor<8xf32>
  %11 = itc.add %2, %10 : (tensor<f32>, tensor<8xf32>) -> tensor<8xf32>
  %12 = itc.mul %1, %11 : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  func.return %12 : tensor<8xf32>
}

// CHECK-LABEL: @tanh_factored(
// CHECK-NEXT: itc.gelu %x tanh
// CHECK-NEXT: func.return
func.func @tanh_factored(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = itc.constant dense<0.7978846> : tensor<f32>
  %1 = itc.mul %x, %0 : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  %2 = itc.constant dense<1.0> : tensor<f32>
  %3 = itc.constant dense<0.044715> : tensor<f32>
  %4 = itc.mul %3, %x : (tensor<f32>, tensor<8xf32>) -> tensor<8xf32>
  %5 = itc.mul %4, %x : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  %6 = itc.add %2, %5 : (tensor<f32>, tensor<8xf32>) -> tensor<8xf32>
  %7 = itc.mul %1, %6 : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  %8 = itc.tanh %7 : tensor<8xf32>
  %9 = itc.constant dense<1.0> : tensor<f32>
  %10 = itc.add %8, %9 : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  %11 = itc.mul %x, %10 : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  %12 = itc.constant dense<0.5> : tensor<f32>
  %13 = itc.mul %11, %12 : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  func.return %13 : tensor<8xf32>
}

// CHECK-LABEL: @other_constant(
// CHECK-NOT: itc.gelu
// CHECK: func.return
func.func @other_constant(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %0 = itc.constant dense<0.5> : tensor<f32>
  %1 = itc.mul %0, %x : (tensor<f32>, tensor<8xf32>) -> tensor<8xf32>
  %2 = itc.constant dense<1.0> : tensor<f32>
  %3 = itc.constant dense<0.7978846> : tensor<f32>
  %4 = itc.constant dense<0.0447> : tensor<f32>
  %5 = itc.constant dense<3.0> : tensor<f32>
  %6 = itc.pow %x, %5 : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  %7 = itc.mul %4, %6 : (tensor<f32>, tensor<8xf32>) -> tensor<8xf32>
  %8 = itc.add %x, %7 : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  %9 = itc.mul %3, %8 : (tensor<f32>, tensor<8xf32>) -> tensor<8xf32>
  %10 = itc.tanh %9 : tensor<8xf32>
  %11 = itc.add %2, %10 : (tensor<f32>, tensor<8xf32>) -> tensor<8xf32>
  %12 = itc.mul %1, %11 : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  %13 = itc.constant dense<1.414> : tensor<f32>
  %14 = itc.div %x, %13 : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  %15 = itc.erf %14 : tensor<8xf32>
  %16 = itc.constant dense<1.0> : tensor<f32>
  %17 = itc.add %15, %16 : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  %18 = itc.constant dense<0.5> : tensor<f32>
  %19 = itc.mul %17, %18 : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  %20 = itc.mul %x, %19 : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  func.return %12, %20 : tensor<8xf32>, tensor<8xf32>
}

// CHECK-LABEL: @other_value(
// CHECK-NOT: itc.gelu
// CHECK: func.return
func.func @other_value(%x: tensor<8xf32>, %y: tensor<8xf32>) -> tensor<8xf32> {
  %0 = itc.constant dense<1.4142135> : tensor<f32>
  %1 = itc.div %x, %0 : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  %2 = itc.erf %1 : tensor<8xf32>
  %3 = itc.constant dense<1.0> : tensor<f32>
  %4 = itc.add %2, %3 : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  %5 = itc.constant dense<0.5> : tensor<f32>
  %6 = itc.mul %4, %5 : (tensor<8xf32>, tensor<f32>) -> tensor<8xf32>
  %7 = itc.mul %y, %6 : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  func.return %7 : tensor<8xf32>
}
