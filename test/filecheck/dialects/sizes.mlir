// RUN: itc-opt %s --split-input-file --verify-diagnostics | itc-opt --split-input-file | filecheck %s

// Extents are printed in a normal form.
// CHECK:      -> tensor<?xf32, #itc.dims<[4 * n]>>
// CHECK-SAME: itc.requires = ["n <= 512"]
func.func @main(%x: tensor<?x4xf32, #itc.dims<[n, 4]>>) -> tensor<?xf32, #itc.dims<[n * 3 + n]>>
    attributes {itc.example = {n = 2}, itc.requires = ["n <= 512"]} {
  %0 = itc.reshape %x : (tensor<?x4xf32, #itc.dims<[n, 4]>>) -> tensor<?xf32, #itc.dims<[4 * n]>>
  func.return %0 : tensor<?xf32, #itc.dims<[4 * n]>>
}

// -----

// Two names are two sizes, even if their examples are equal.
func.func @main(%x: tensor<?xf32, #itc.dims<[n]>>, %y: tensor<?xf32, #itc.dims<[m]>>)
    attributes {itc.example = {n = 2, m = 2}} {
  // expected-error @+1 {{itc.add}}
  %0 = "itc.add"(%x, %y) : (tensor<?xf32, #itc.dims<[n]>>, tensor<?xf32, #itc.dims<[m]>>) -> tensor<?xf32, #itc.dims<[n]>>
  func.return
}
