import pytest

from benchmarks import hlo

PROGRAM = """HloModule step

%fused_add (p: bf16[4,8]) -> bf16[4,8] {
  %p = bf16[4,8]{1,0} parameter(0)
  ROOT %add = bf16[4,8]{1,0} add(%p, %p), metadata={op_name="jvp(MoDOT)/stage1/casm2/add"}
}

ENTRY %main (x: bf16[4,8], w: f32[8,2]) -> pred[3] {
  %x = bf16[4,8]{1,0} parameter(0)
  %w = f32[8,2]{1,0} parameter(1)
  %sum = bf16[4,8]{1,0} fusion(%x), kind=kLoop, calls=%fused_add
  %view = bf16[32]{0} bitcast(%sum)
  %matmul = (f32[4,2]{1,0}, s8[4096]{0}) custom-call(%view, %w), metadata={op_name="refiner/casm"}
  %result = f32[4,2]{1,0} get-tuple-element(%matmul), index=0
  ROOT %copy.1 = pred[3]{0} copy(%result)
}
"""


def test_list_kernels_reports_component_and_traffic():
    kernels = [(x.name, x.component, x.traffic_bytes) for x in hlo.list_kernels(PROGRAM)]
    assert kernels == [
        ("sum", "casm", 64 + 64),
        ("matmul", "refiner", 64 + 64 + 32),  # Excludes the scratch buffer.
        ("copy.1", "other", 32 + 3),
    ]


def test_list_collectives_reports_result_bytes():
    program = PROGRAM.replace("bitcast(", "all-gather(").replace("custom-call(", "all-reduce(")
    assert hlo.list_collectives(program) == [("all-gather", 64), ("all-reduce", 32 + 4096)]


def test_list_kernels_rejects_control_flow():
    with pytest.raises(ValueError, match="inside the while instruction view"):
        hlo.list_kernels(PROGRAM.replace("bitcast(", "while("))
