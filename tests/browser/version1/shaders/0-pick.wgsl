struct kp_Arguments {
    kernel: u32,
    serial: u32,
    @size(8) zero: u32,
    @size(8) kp_grid0: i32,
    @size(8) kp_table_offset: u32,
    @size(16) kp_table_shape0: i32,
    @size(8) kp_where_offset: u32,
    @size(16) kp_where_shape0: i32,
    @size(8) kp_total_offset: u32,
    @size(16) kp_total_shape0: i32,
    @size(8) kp_out_offset: u32,
    @size(8) kp_out_shape0: i32,
}
@group(0) @binding(0) var<uniform> kp_args: kp_Arguments;
@group(0) @binding(1) var<storage, read_write> kp_log: array<atomic<u32>>;
@group(0) @binding(2) var<storage, read> table: array<f32>;
@group(0) @binding(3) var<storage, read> where_1: array<vec4<i32>>;
@group(0) @binding(4) var<storage, read_write> total: array<atomic<i32>>;
@group(0) @binding(5) var<storage, read_write> out: array<vec4<f32>>;

fn kp_fault0(site: u32, value: u32, value_1: u32) {
    atomicStore(&kp_log[1u], kp_args.serial);
    let v = atomicLoad(&kp_log[0u]);
    if (v == 0u) {
        let v_1 = atomicExchange(&kp_log[0u], 1u);
        if (v_1 == 0u) {
            atomicStore(&kp_log[4u], kp_args.kernel);
            atomicStore(&kp_log[5u], site);
            atomicStore(&kp_log[6u], value);
            atomicStore(&kp_log[8u], value_1);
        }
    }
}

@compute @workgroup_size(256)
fn pick_kernel(
    @builtin(local_invocation_index) kp_thread: u32,
    @builtin(workgroup_id) kp_id: vec3<u32>,
    @builtin(num_workgroups) kp_count: vec3<u32>,
) {
    let kp_group = kp_id.x + kp_id.y * kp_count.x;
    let grid0 = kp_args.kp_grid0;
    let table_offset = kp_args.kp_table_offset;
    let table_shape0 = kp_args.kp_table_shape0;
    let where_offset = kp_args.kp_where_offset;
    let where_shape0 = kp_args.kp_where_shape0;
    let total_offset = kp_args.kp_total_offset;
    let total_shape0 = kp_args.kp_total_shape0;
    let out_offset = kp_args.kp_out_offset;
    let out_shape0 = kp_args.kp_out_shape0;
    let table_start = table_offset >> 2u;
    let where_start = where_offset >> 2u;
    let total_start = total_offset >> 2u;
    let out_start = out_offset >> 2u;
    let v = (kp_group * 256u) + kp_thread;
    let group_id0 = i32(v);
    if (((u32(grid0) + 3u) / 4u) > v) {
        var is_sound: bool = true;
        let first = group_id0 * 4i;
        if ((((grid0 - 3i) > first) & ((where_shape0 - 3i) > first)) & ((out_shape0 - 3i) > first)) {
            let where_pack = where_1[(where_start + u32(first)) >> 2u];
            let v_1 = where_pack[0u];
            let v_2 = where_pack[1u];
            let v_3 = where_pack[2u];
            let v_4 = where_pack[3u];
            let v_5 = select(v_1, v_1 + table_shape0, 0i > v_1);
            let v_6 = u32(table_shape0);
            if (!(v_6 > u32(v_5))) {
                is_sound = false;
                kp_fault0(0u, bitcast<u32>(v_1), bitcast<u32>(table_shape0));
            }
            let v_7 = table[table_start + u32(v_5)];
            if ((!(u32(total_shape0) > 0u)) & is_sound) {
                is_sound = false;
                kp_fault0(1u, 0u, bitcast<u32>(total_shape0));
            }
            if (is_sound) {
                let v_8 = atomicAdd(&total[total_start + 0u], 1i);
            }
            let v_9 = select(v_2, v_2 + table_shape0, 0i > v_2);
            if ((!(v_6 > u32(v_9))) & is_sound) {
                is_sound = false;
                kp_fault0(0u, bitcast<u32>(v_2), bitcast<u32>(table_shape0));
            }
            let v_10 = table[table_start + u32(v_9)];
            if (is_sound) {
                let v_11 = atomicAdd(&total[total_start + 0u], 1i);
            }
            let v_12 = select(v_3, v_3 + table_shape0, 0i > v_3);
            if ((!(v_6 > u32(v_12))) & is_sound) {
                is_sound = false;
                kp_fault0(0u, bitcast<u32>(v_3), bitcast<u32>(table_shape0));
            }
            let v_13 = table[table_start + u32(v_12)];
            if (is_sound) {
                let v_14 = atomicAdd(&total[total_start + 0u], 1i);
            }
            let v_15 = select(v_4, v_4 + table_shape0, 0i > v_4);
            if ((!(v_6 > u32(v_15))) & is_sound) {
                is_sound = false;
                kp_fault0(0u, bitcast<u32>(v_4), bitcast<u32>(table_shape0));
            }
            let v_16 = table[table_start + u32(v_15)];
            if (is_sound) {
                let v_17 = atomicAdd(&total[total_start + 0u], 1i);
            }
            if (is_sound) {
                let v_18 = vec4<f32>(v_7, v_10, v_13, v_16);
                out[(out_start + u32(first)) >> 2u] = v_18;
            }
        } else {
            for (var lane: i32 = 0i; lane < 4i; lane++) {
                if ((grid0 - first) > lane) {
                    let v_19 = first + lane;
                    let v_20 = u32(v_19);
                    if ((!(u32(where_shape0) > v_20)) & is_sound) {
                        is_sound = false;
                        kp_fault0(2u, bitcast<u32>(v_19), bitcast<u32>(where_shape0));
                    }
                    let v_21 = where_start + u32(v_19);
                    let v_22 = where_1[v_21 >> 2u][v_21 & 3u];
                    let v_23 = select(v_22, v_22 + table_shape0, 0i > v_22);
                    if ((!(u32(table_shape0) > u32(v_23))) & is_sound) {
                        is_sound = false;
                        kp_fault0(0u, bitcast<u32>(v_22), bitcast<u32>(table_shape0));
                    }
                    let v_24 = table[table_start + u32(v_23)];
                    if ((!(u32(out_shape0) > v_20)) & is_sound) {
                        is_sound = false;
                        kp_fault0(3u, bitcast<u32>(v_19), bitcast<u32>(out_shape0));
                    }
                    if (is_sound) {
                        let v_25 = out_start + u32(v_19);
                        out[v_25 >> 2u][v_25 & 3u] = v_24;
                    }
                    if ((!(u32(total_shape0) > 0u)) & is_sound) {
                        is_sound = false;
                        kp_fault0(1u, 0u, bitcast<u32>(total_shape0));
                    }
                    if (is_sound) {
                        let v_26 = atomicAdd(&total[total_start + 0u], 1i);
                    }
                }
            }
        }
    }
}
