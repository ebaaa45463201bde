// As `warpgroup_step`, over 32 bytes of depth. `tall` may be in registers, and without `adds` the sums start again.
{% for rows, operand, from_registers, transposed in narrow_steps %}
{% set count = rows // 2 %}
{% set total, letter = ("int", "r") if operand == "i8" else ("float", "f") %}
{% set next = count + (4 if from_registers else 1) %}
{% if transposed %}
// The lines of `wide` are its depths.
{% endif %}
OW_FN void {{ "transposed_step" if transposed else "narrow_step" }}({{ total }} (&sums)[{{ count }}], {{ "const u32 (&tall)[4]" if from_registers else "i64 tall" }}, i64 wide, int adds, {{ operand }}) {
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, %{{ next + 1 }}, 0;\n\t"
               "wgmma.mma_async.sync.aligned.m64n{{ rows }}{{ "k32.s32.s8.s8" if operand == "i8" else "k%d.f32.%s.%s" % (16 if "16" in operand else 32, operand, operand) }} {"
{% for line in range(count) | batch(16) %}
               "%{{ line | join(", %") }}{{ ", " if not loop.last }}"
{% endfor %}
               "}, {{ "{%" ~ range(count, next) | join(", %") ~ "}" if from_registers else "%" ~ count }}, %{{ next }}, adds{{ ", 1, 1" if operand != "i8" }}{{ ", 0" * (not from_registers) ~ ", %d" % transposed if "16" in operand }};}"
{% for line in range(count) | batch(8) %}
               {{ ":" if loop.first else " " }} "+{{ letter }}"(sums[{{ line | join(']), "+' ~ letter ~ '"(sums[') }}]){{ "," if not loop.last }}
{% endfor %}
               : {{ '"r"(tall[0]), "r"(tall[1]), "r"(tall[2]), "r"(tall[3])' if from_registers else '"l"(tall)' }}, "l"(wide), "r"(adds));
}
{% endfor %}
